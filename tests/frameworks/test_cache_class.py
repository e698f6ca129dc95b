"""fatattn.transformers.Cache, in tiny random models."""

import copy

import pytest

import fatattn
from tensors import torch

transformers = pytest.importorskip("transformers", "5.27")
from test_transformers import SIZES, WINDOWS  # noqa: E402

Cache = fatattn.transformers.Cache
WHOLE_BLOCKS = SIZES | {"head_dim": 64, "initializer_range": 0.1, "eos_token_id": None}
pytestmark = pytest.mark.filterwarnings("ignore::fatattn.FallbackWarning")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def twins(device, kind="gemma3_text", **settings):
    """With fatattn, and with eager attention in float64."""
    config = transformers.AutoConfig.for_model(kind, **WHOLE_BLOCKS | settings)
    ours, eager = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=name
        )
        for name in ("fatattn", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    return ours.eval().to(device), eager.eval().double().to(device)


def prompts(device, batch=2, tokens=15):
    return torch.randint(1, 99, (batch, tokens), device=device)


def in_steps(model, tokens, cache, sizes=(9, 4, 1, 1)):
    return torch.cat([model(x, past_key_values=cache).logits for x in tokens.split(sizes, 1)], 1)


def error_of(actual, expected):
    return float((actual - expected).norm() / expected.norm())


class RoundingCache(transformers.DynamicCache):
    def __init__(self, format):
        super().__init__()
        self.format = format

    def update(self, keys, values, *arguments, **named):
        rounded = (
            fatattn.dequantize(fatattn.quantize(x.float(), self.format), self.format).double()
            for x in (keys, values)
        )
        return super().update(*rounded, *arguments, **named)


@pytest.mark.parametrize(
    ("format", "row_bytes"), [("fp16", 128), ("fp8_e4m3", 64), ("q8_0", 68), ("Q4_0", 36)]
)
def test_a_format_loses_only_its_rounding(device, format, row_bytes):
    # With one layer, nothing that attention rounds is quantized again.
    ours, eager = twins(device, "llama", num_hidden_layers=1)
    tokens, cache = prompts(device), Cache(ours.config, 20, format)
    actual = in_steps(ours, tokens, cache)
    assert error_of(actual, in_steps(eager, tokens, RoundingCache(format))) < 2e-3
    assert cache.layers[0].keys.nbytes == 2 * 20 * 2 * row_bytes


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}],
    ids=str,
)
def test_generate(device, settings):
    ours, eager = twins(device, **WINDOWS)
    tokens = prompts(device, 1 if "prompt_lookup_num_tokens" in settings else 2, 7).repeat(1, 2)
    is_real = torch.ones_like(tokens)
    is_real[1:, :5] = 0
    usual = {"attention_mask": is_real, "max_new_tokens": 9, "do_sample": False} | settings
    usual |= {"output_logits": True, "return_dict_in_generate": True}
    expected = eager.float().generate(tokens, **usual)  # in float64, its padded rows give NaN
    cache = Cache(ours.config, 40)
    for _ in range(2):
        actual = ours.generate(tokens, past_key_values=cache, disable_compile=True, **usual)
        assert actual.sequences.equal(expected.sequences)
        assert error_of(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-5
        cache.reset()


def test_no_mask_is_built_and_the_cache_stays_where_it_is(device, monkeypatch):
    ours, eager = twins(device, **WINDOWS)
    tokens, cache = prompts(device), Cache(ours.config, 20)
    monkeypatch.delattr("fatattn.transformers._masks.sdpa_mask")
    first = in_steps(ours, tokens[:, :9], cache, 9)
    places = [layer.keys.data_ptr() for layer in cache.layers]
    actual = torch.cat([first, in_steps(ours, tokens[:, 9:], cache, (4, 1, 1))], 1)
    assert error_of(actual, eager(tokens).logits) < 1e-5
    assert places == [layer.keys.data_ptr() for layer in cache.layers]


def test_a_prompt_ignores_a_window_that_the_model_does(device):
    ours, eager = twins(device, "llama", sliding_window=6)
    tokens = prompts(device)
    actual = ours(tokens, past_key_values=Cache(ours.config, 20)).logits
    assert error_of(actual, eager(tokens).logits) < 1e-5


def test_a_full_mask_is_obeyed(device):
    ours, eager = twins(device, "llama")
    tokens = prompts(device)
    shown = (torch.rand(2, 1, 15, 20, device=device) < 0.5) | torch.eye(
        15, 20, device=device
    ).bool()
    actual = ours(tokens, attention_mask=shown, past_key_values=Cache(ours.config, 20)).logits
    additive = torch.where(shown[..., :15], 0.0, -torch.inf).double()
    assert error_of(actual, eager(tokens, attention_mask=additive).logits) < 1e-5


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_decode_step_compiles_once_into_one_graph(device, format):
    ours, _ = twins(device, **WINDOWS)
    tokens, caches = prompts(device), [Cache(ours.config, 20, format) for _ in range(2)]
    for cache in caches:
        ours(tokens[:, :9], past_key_values=cache)
    torch._dynamo.reset()
    compiled = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    steps = [x.contiguous() for x in tokens[:, 9:].split(1, 1)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for step in steps:
            actual = compiled(step, past_key_values=caches[0]).logits
            assert error_of(actual, ours(step, past_key_values=caches[1]).logits) < 1e-5


def test_a_full_cache_is_not_written_to():
    ours, _ = twins("cpu", "llama")
    cache = Cache(ours.config, 15)
    ours(prompts("cpu"), past_key_values=cache)
    before = cache.layers[0].keys.clone()
    with pytest.raises(RuntimeError, match="the cache is full"):
        ours(prompts("cpu", tokens=1), past_key_values=cache)
    assert cache.layers[0].keys.equal(before) and cache.get_seq_length() == 15


def test_an_older_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("fatattn.transformers._cache.transformers.__version__", "5.17.0")
    with pytest.raises(fatattn.UnsupportedError, match=r"5\.27 or later, not 5\.17"):
        Cache(transformers.LlamaConfig(), 20)


def test_mistakes_are_named():
    ours, eager = twins("cpu", "llama", head_dim=16)
    tokens = prompts("cpu")
    for settings, words in [((0,), "max_cache_len is 0"), ((9, "q3"), "format is 'q3'")]:
        with pytest.raises(ValueError, match=words):
            Cache(ours.config, *settings)
    with pytest.raises(ValueError, match="32"):
        ours(tokens, past_key_values=Cache(ours.config, 20, "q8_0"))
    with pytest.raises(fatattn.UnsupportedError, match='needs attn_implementation="fatattn"'):
        eager.float()(tokens, past_key_values=Cache(eager.config, 20))
    with pytest.raises(fatattn.UnsupportedError, match="decoder-only"):
        Cache(transformers.T5Config(), 20)
    ours(tokens, past_key_values=(cache := Cache(ours.config, 40)))
    with pytest.raises(ValueError, match="holds 2 sequences, but got 1"):
        ours(tokens[:1], past_key_values=cache)
