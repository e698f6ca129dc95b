"""The selector, for every architecture, against builds as CMake would make them. No GPU is used."""

import itertools
import re

import pytest

from programs import CUDA_13_ARCHS, ROOT, cmake_script, run

pytestmark = pytest.mark.toolchain

CARDS = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 150]
FP16 = 2
DERIVED = [75, 80, 86, 87, 89, 120]
# The image that each card loads for bf16, as tier:image; "-" where the build has none for it.
BUILDS = {
    "all": "simt:sm_75 sm_80 sm_86 - sm_89 sm_90a sm_100 sm_100 - sm_120 sm_120 compute_120",
    "80;90;100": "- sm_80 sm_80 - sm_80 sm_90a sm_100 sm_100" + " compute_100" * 4,
    "75-virtual": "simt:compute_75 " * 12,
    "80-virtual": "- " + "compute_80 " * 11,
    "75+PTX;90a": "simt:sm_75 " + "simt:compute_75 " * 4 + "sm_90a" + " compute_90" * 6,
    "100f-real": "- - - - - - sm_100f sm_100f - - - -",
    "120": "- - - - - - - - - sm_120 sm_120 compute_120",
    "none": "- " * 12,
}


def most_shared_bytes(text):
    return max(map(int, re.findall(r"(\d+) bytes of shared", text)), default=0)


@pytest.fixture(scope="module")
def select(native_build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    body = f"""
        file(GLOB files "{ROOT}/native/ops/*/*/groups.cmake")
        foreach(file IN LISTS files)
          include("${{file}}")
        endforeach()
        fat_parse_archs(targets REQUEST "${{R}}" SUPPORTED {CUDA_13_ARCHS})
        get_property(groups GLOBAL PROPERTY FAT_GROUPS)
        foreach(group IN LISTS groups)
          get_property(archs GLOBAL PROPERTY FAT_GROUP_${{group}}_ARCHS)
          fat_group_images(images ARCHS ${{archs}} TARGETS ${{targets}})
          string(APPEND result "${{group}}=${{images}}|")
          get_property(is_unverified GLOBAL PROPERTY FAT_GROUP_${{group}}_UNVERIFIED)
          if(is_unverified)
            string(APPEND unverified "${{group}} ")
          endif()
        endforeach()
        string(APPEND result "unverified=${{unverified}}")
    """
    groups = {
        build: cmake_script(folder, body, R=build)[0].replace(";", " ").split("|")
        for build in BUILDS
    }

    def decision(build, **settings):
        words = [f"{name}={value}" for name, value in settings.items()]
        return run(native_build / "tests/native/select_probe", *groups[build], *words).stdout

    return decision


@pytest.mark.parametrize("build", BUILDS)
def test_each_card_gets_the_best_kernel_that_it_can_load(select, build):
    for sm, expected in zip(CARDS, BUILDS[build].split(), strict=True):
        text = select(build, sm=sm)
        if expected == "-":
            assert f"no code for a typical card (sm_{sm})" in text
            assert "It was built for" in text and f"CUDA_ARCHS={sm}" in text
            continue
        tier, _, image = expected.rpartition(":")
        assert f"(tier {tier or 'mma'}, image {image})" in text, sm
        assert ("fallback:" in text) == (tier == "simt")
        origin = "measured" if sm == 90 else "derived" if sm in DERIVED else "inherited"
        assert f"sm_{min(sm, 121)} row, {origin}" in text


@pytest.mark.parametrize(
    ("build", "card"),
    [("all", {"sm": 75}), ("75-virtual", {"sm": 90}), ("all", {"sm": 90, "as_arch": 75})],
)
def test_turing_has_tensor_cores_for_fp16(select, build, card):
    # The variants that its images hold. A later card's lack those that only Turing needs.
    has_own = "as_arch" not in card
    for problem, kernel in [
        ({"dim": 64}, "decode_mma_d64_r8"),
        ({"dim": 256, "queries": 8}, "decode_mma_d256_r16"),
        (
            {"dim": 64, "queries": 5000},
            "prefill_mma_" + ("d64_r32_n64" if has_own else "d64_r16_n128"),
        ),
        ({"dim": 128, "queries": 20}, "prefill_mma_d128_r16_n64_fp16"),
        (
            {"dim": 128, "queries": 5000},
            "prefill_mma_" + ("d128_r32_n32" if has_own else "d128_r16_n64"),
        ),
        ({"dim": 192, "queries": 500}, "prefill_mma_" + ("d256_r16" if has_own else "d576_r16")),
        (
            {"dim": 256, "queries": 500},
            "prefill_mma_" + ("d256_r16_n16" if has_own else "d576_r16"),
        ),
        ({"dim": 320}, "prefill_mma_d576_r16_n16_fp16"),
        ({"mla_heads": 8}, "mla_mma_r16_n16_fp16"),
        ({"mla_heads": 128, "queries": 3}, "mla_mma_r16_n16_fp16"),
    ]:
        text = select(build, type=FP16, **card, **problem)
        assert f"kernel:    {kernel}" in text and "fallback" not in text
        assert most_shared_bytes(text) <= 64 << 10 or ("decode" in kernel and build != "all")
        text = select(build, **card, **problem)
        assert "tier simt" in text and "fallback:" in text and "lack bf16; use fp16" in text
    text = select(build, type=FP16, dim=328, **card)
    assert "fallback:" in text and "does not fit this GPU's shared memory" in text


@pytest.mark.parametrize(
    ("name", "tier"),
    [
        ("Tesla T4", "mma"),
        ("NVIDIA T4G", "mma"),
        ("NVIDIA GeForce RTX 2060", "mma"),
        ("Quadro RTX 5000", "mma"),
        ("NVIDIA GeForce GTX 1660 SUPER", "simt"),
        ("NVIDIA GeForce MX550", "simt"),
        ("NVIDIA T400 4GB", "simt"),
        ("T1000", "simt"),
    ],
)
def test_a_turing_without_tensor_cores_stays_on_simt(select, name, tier):
    for problem in {}, {"queries": 500}, {"mla_heads": 16}:
        text = select("all", sm=75, type=FP16, name=name, **problem)
        assert f"(tier {tier}," in text and "fallback" not in text
        assert ("has no tensor cores" in text) == (tier == "simt")
    assert "(tier mma," in select("all", sm=75, type=FP16, name=name, tier=3)


@pytest.mark.parametrize("dim", [8, 64, 128, 256, 576])
@pytest.mark.parametrize(
    ("as_arch", "kilobytes"), [(61, 48), (75, 64), (80, 163), (86, 99), (90, 227)]
)
def test_a_lesser_card_limits_tiers_and_shared_memory(select, as_arch, kilobytes, dim):
    for type, queries in [(1, 1), (3, 1), (3, 8), (3, 500)]:
        text = select("all", sm=90, as_arch=as_arch, dim=dim, type=type, queries=queries)
        assert ("mma, image" in text) == (as_arch >= 80 and type == 3)
        is_prefill = as_arch == 90 and dim <= 256 and queries > 8
        is_one_wave = as_arch == 90 and dim in (128, 256) and queries == 8
        assert ("kernel:    prefill_wgmma" in text) == is_prefill
        assert ("tier wgmma" in text) == (is_prefill or is_one_wave)
        assert f"sm_{as_arch} row" in text
        assert most_shared_bytes(text) <= kilobytes << 10


@pytest.mark.parametrize("queries", [1, 2])
def test_a_short_decode_that_may_pass_its_hint_fits_pascal(select, queries):
    lengths = {"batch": 1, "queries": queries, "keys": 99, "likely_keys": 9}
    text = select("all", sm=75, as_arch=61, dim=256, type=1, **lengths)
    assert "kernel:    decode_simt_d256" in text and most_shared_bytes(text) <= 48 << 10


@pytest.mark.parametrize(("sm", "kilobytes"), [(75, 64), (80, 163), (86, 99), (120, 99)])
def test_kda_fits_each_card(select, sm, kilobytes):
    for heads, dim, gate_type in itertools.product([4, 32, 96], [64, 128], [1, 3]):
        text = select("all", sm=sm, kda_heads=heads, dim=dim, gate_type=gate_type)
        assert ("kda_mma_k" if sm >= 80 else "kda_simt_k") in text and "fallback" not in text
        assert most_shared_bytes(text) <= kilobytes << 10


def test_wgmma_needs_hopper_and_its_own_machine_code(select):
    for build, sm, tier in [
        ("all", 90, "wgmma"),
        ("80;90;100", 100, "mma"),
        ("80-virtual", 90, "mma"),
    ]:
        text = select(build, sm=sm, queries=500)
        assert f"kernel:    prefill_{tier}_d128" in text and "fallback" not in text


@pytest.mark.parametrize(
    ("sm", "kilobytes"), [(80, 163), (86, 99), (90, 227), (100, 227), (120, 99)]
)
def test_mla_fits_each_card(select, sm, kilobytes):
    for heads in (1, 16, 32, 128):
        text = select("all", sm=sm, mla_heads=heads)
        assert f"kernel:    mla_{'wgmma' if sm == 90 and heads > 16 else 'mma'}_" in text
        assert most_shared_bytes(text) <= kilobytes << 10 and "fallback" not in text
    assert "never been run on any GPU" in text or sm != 100


BLACKWELL = {"sm": 100, "mla_heads": 128, "allow_unverified": 1}


@pytest.mark.parametrize(
    ("settings", "kernel", "blocks", "terms"),
    [
        (
            {"page": 128},
            "",
            2 * 4 * 18,
            "0+576x73728 512+576x73728 0+576x73728 512+576x73728 table 32",
        ),
        ({"page": 0, "batch": 80}, "", 2 * 80, "0+576x2359296 512+576x2359296 table 0"),
        ({"page": 64, "splits": 3}, "_gather", 2 * 4 * 3, "0+576x36864 512+576x36864 table 64"),
        (
            {"page": 1, "batch": 1},
            "_gather",
            2 * 32,
            "512+576x73728 0+576x576 512+576x576 table 4096",
        ),
    ],
)
def test_what_cutlass_is_told(select, settings, kernel, blocks, terms):
    text = select("all", **BLACKWELL | settings)
    assert f"mla_tcgen05{kernel}_bf16 (tier tcgen05, image sm_100a)" in text
    assert f"launch:  {blocks} blocks of 256" in text and terms in text
    requests, table = settings.get("batch", 4), int(terms.split()[-1])
    needed = blocks // 2 * 128 * 513 * 4 + requests * (132 + table) * 4
    assert int(re.search(r"workspace: (\d+)", text)[1]) >= needed


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"mla_heads": 64}, "128 heads"),
        ({"queries": 2}, "one token per request"),
        ({"page": 48}, "a power of two up to 128"),
        ({"page": 256}, "a power of two up to 128"),
        ({"scale": 0}, "a positive scale"),
        ({"step": -1}, "strides that are positive"),
        ({"splits": 257}, "up to 256 splits"),
        ({"batch": 40000}, "32-bit counters"),
        ({"sm": 120}, "lacks its instructions"),
    ],
)
def test_what_cutlass_refuses_goes_to_mma(select, settings, reason):
    text = select("all", **BLACKWELL | settings)
    assert "kernel:    mla_mma" in text and re.search(f"refused: mla_tcgen05: .*{reason}", text)


@pytest.mark.parametrize(
    ("build", "card", "words"),
    [
        ("all", {"sm": 87, "driver": 13010}, "no code for"),
        ("all", {"sm": 87, "driver": 13020}, "image sm_86"),
        ("80;90;100", {"sm": 101, "driver": 13020}, "image compute_100"),
        ("100f-real", {"sm": 101}, "no code for"),
        ("all", {"sm": 110}, "CUDA_ARCHS=110 and CUDA 13"),
    ],
)
def test_a_jetson_loads_no_desktop_machine_code(select, build, card, words):
    assert words in select(build, **card)


def test_cutlass_is_not_used_on_sm_103(select):
    assert "kernel:    mla_mma" in select("all", sm=103, mla_heads=128, allow_unverified=1)


def test_a_greater_card_cannot_be_pretended(select):
    assert "can only name a lesser card" in select("all", sm=86, as_arch=90)


def test_strict_refuses_only_what_is_a_fallback(select):
    assert "strict is on" in select("all", sm=90, strict=1, dim=100)
    assert "strict is on" in select("75-virtual", sm=90, strict=1)
    for meant_for_simt in ({"type": 1}, {"tier": 2}, {"as_arch": 61}):
        text = select("all", strict=1, **meant_for_simt)
        assert "tier simt" in text and "fallback" not in text


def test_strict_lets_turing_fall_back(select):
    for turing in {"sm": 75}, {"as_arch": 75}:
        text = select("all", strict=1, **turing)
        assert "tier simt" in text and "fallback:" in text


def test_a_forced_tier_is_used_or_refused(select):
    assert "lacks its instructions" in select("all", sm=80, tier=4)
    assert "forced tier 'mma'" in select("75-virtual", sm=90, tier=3)
    assert "no kernel on that tier" in select("all", sm=90, tier=5)


def test_an_unverified_kernel_runs_only_on_request(select):
    assert "never been run on any GPU" in select("all", sm=86, unverified="decode_mma")
    assert "tier mma" in select("all", sm=86, unverified="decode_mma", allow_unverified=1)


def test_forcing_ptx_hides_machine_code(select):
    assert "image compute_90" in select("75+PTX;90a", sm=90, ptx_only=1)
    assert "with CUDA_FORCE_PTX_JIT set" in select("80;90;100", sm=90, ptx_only=1)


def test_a_missing_or_old_driver_is_explained(select):
    assert re.search("no NVIDIA driver was found.*R580", select("all", driver=0))
    assert re.search(r"supports CUDA 12\.4.*needs CUDA 13.*Update", select("all", driver=12040))
