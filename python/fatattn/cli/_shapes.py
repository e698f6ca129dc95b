"""The models that the command line knows, and the flags that change their shapes."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

from fatattn._bench.latent import Gathered, Indexer, LatentAppend
from fatattn._bench.logged_shapes import logged_workloads
from fatattn._bench.neighbours import Append, Conv, Norm
from fatattn._bench.workload import Attention, Kda, Mla, Workload
from fatattn._types import FORMAT_CODES, PACKED_SIZES, cache_format_name, format_name

_MODELS: list[Workload] = [
    Attention("llama3-1b", 32, 8, 64),
    Attention("llama3-8b", 32, 8, 128),
    Attention("llama3-70b", 64, 8, 128),
    Attention("llama3-70b-tp8", 8, 1, 128),
    Attention("qwen2.5-7b", 28, 4, 128),
    Attention("qwen3.5-27b", 24, 4, 256),
    Attention("gemma3-12b", 16, 8, 256),
    Attention("gpt-oss", 64, 8, 64),
    Attention("phi3-mini", 32, 32, 96),
    Attention("deepseek-v3-tp8", 16, 16, 192, 128),
    Mla("deepseek-v3-mla", 128),
    Mla("kimi-k2-mla", 64),
    Gathered("deepseek-v3-mla-fp8", 128, 576, keys=4096, format="fp8_e4m3"),
    Gathered("deepseek-v3.2-sparse", 128, 576, top=2048, format="fp8_ds_mla"),
    Gathered("deepseek-v4-sparse", 64, 512, top=640, format="fp8_ds_v4"),
    Indexer("deepseek-v3.2-indexer", 64, 128, keys=32768, top=2048),
    LatentAppend("deepseek-v3.2-append", 1, 1, 576, format="fp8_ds_mla"),
    Kda("kimi-linear", 32, 32, 128, "softplus"),
    Kda("qwen3-next-gdn", 32, 16, 128, "scalar"),
    Conv("kimi-linear-conv", 32, 32, 128),
    Norm("kimi-linear-norm", 32, 32, 128),
    Append("qwen3-8b-append", 32, 8, 128),
]
MODELS = {workload.model: workload for workload in _MODELS}


def workload_of(model: str, **changes: Any) -> Workload:
    """A model with some fields changed. `format` stands for both of the cache's formats."""
    base = MODELS.get(model.strip().lower())
    if not base:
        raise ValueError(f"{model!r} is not a known model; they are {', '.join(MODELS)}")
    if isinstance(base, Attention | Append):
        format = format_name("--format", changes.pop("format", changes.get("dtype", base.dtype)))
        changes = {"k_format": format, "v_format": format} | changes
    elif isinstance(base, Gathered | LatentAppend) and "format" in changes:
        changes["format"] = cache_format_name(changes["format"])
    for name in changes.keys() - {field.name for field in fields(base)}:
        raise ValueError(f"--{name.replace('_', '-')} does not apply to {base.model}")
    if isinstance(base, Kda) and "heads" in changes:
        changes.setdefault("kv_heads", max(changes["heads"] * base.kv_heads // base.heads, 1))
    workload = replace(base, **changes)
    shape = workload.heads, workload.kv_heads, workload.dim
    if shape == (base.heads, base.kv_heads, base.dim):
        return workload
    return replace(workload, model="{} {}/{}x{}".format(base.operation, *shape))


def _count(text: str, least: int = 1) -> int:
    """A whole number; 32k is 32768."""
    digits = text.strip().lower().replace(",", "").replace("_", "")
    number = digits.removesuffix("k")
    if not number.isdecimal() or int(number) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
    return int(number) * (1 if number == digits else 1024)


def _format(text: str) -> str:
    try:
        return format_name("the format", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    shape = parser.add_argument_group("shape", "Each flag changes the named model, or llama3-8b.")
    for flag, meaning in (
        ("--heads", "query heads"),
        ("--kv-heads", "KV heads; for kda, the heads of q and k"),
        ("--dim", "head size"),
        ("--value-dim", "head size of V, where it differs"),
        ("--batch", "requests (default 1)"),
        ("--queries", "query tokens per request (default 1, or 8k for kda)"),
        ("--keys", "keys per request, such as 32k (default 4k)"),
        ("--top", "keys that each query lists or chooses"),
        ("--capacity", "keys that the page table has room for (default: --keys)"),
    ):
        shape.add_argument(flag, type=_count, metavar="N", help=meaning)
    shape.add_argument(
        "--page-size",
        type=lambda text: _count(text, 0),
        metavar="N",
        help="0 is unpaged (default 16, or 64 for mla)",
    )
    shape.add_argument(
        "--dtype",
        type=_format,
        choices=["fp16", "bf16", "fp32"],
        help="of the queries (default bf16)",
    )
    shape.add_argument(
        "--format",
        type=lambda text: name if (name := text.strip().lower()) in PACKED_SIZES else _format(text),
        help=f"of the cache: {', '.join([*FORMAT_CODES, *PACKED_SIZES])} (default: the dtype)",
    )
    shape.add_argument("--k-format", type=_format, metavar="FORMAT", help="of K alone")
    shape.add_argument("--v-format", type=_format, metavar="FORMAT", help="of V alone")
    shape.add_argument(
        "--masked", action="store_true", default=None, help="causality as a mask, as in llama.cpp"
    )
    shape.add_argument(
        "--drafts", action="store_true", default=None, help="kda keeps the state after each token"
    )
    shape.add_argument(
        "--gate",
        type=lambda text: text.strip().lower(),
        choices=["bounded", "softplus", "scalar"],
        help="of kda",
    )


def shape_changes(options: argparse.Namespace) -> dict[str, Any]:
    names = {field.name for kind in get_args(Workload) for field in fields(kind)[1:]} | {"format"}
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def workload_from(options: argparse.Namespace, model: str | None) -> Workload:
    return workload_of(model or "llama3-8b", **shape_changes(options))


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"any of {', '.join(MODELS)}; with no model and no shape, a standard set",
    )
    parser.add_argument(
        "--shapes", type=user_path, metavar="FILE", help="those of a saved call log"
    )
    parser.add_argument("--device", type=int, default=0, help="the GPU to use (default 0)")
    add_shape_arguments(parser)


def workloads_from(options: argparse.Namespace, standard: list[Workload]) -> list[Workload]:
    if not options.models and not shape_changes(options):
        return [*logged_workloads(options.shapes)] if options.shapes else standard
    if options.shapes:
        raise ValueError("--shapes cannot be combined with a model or a shape flag")
    return [workload_from(options, model) for model in options.models or [None]]
