"""The names of element types and cache formats, and their codes in fatattn.h."""

from typing import Any

# By NumPy's names, which PyTorch and CuPy share.
DTYPE_CODES = {
    "float32": 1,
    "float16": 2,
    "bfloat16": 3,
    "float8_e4m3fn": 4,
    "float8_e5m2": 5,
    "uint8": 32,
    "bool": 33,
    "int32": 34,
    "int64": 35,
}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}

FORMAT_CODES = {
    "fp32": 1,
    "fp16": 2,
    "bf16": 3,
    "fp8_e4m3": 4,
    "fp8_e5m2": 5,
    "q8_0": 6,
    "q5_1": 7,
    "q5_0": 8,
    "q4_1": 9,
    "q4_0": 10,
}
_SPELLINGS = (
    FORMAT_CODES
    | {DTYPE_NAMES[code]: code for code in range(1, 6)}
    | {"f32": 1, "f16": 2, "e4m3": 4, "e5m2": 5}
)


# Of the latent operations.
CACHE_FORMAT_CODES = dict(list(FORMAT_CODES.items())[:4]) | {
    "fp8_ds_mla": 11,
    "fp8_ds_v4": 12,
    "fp8_ds_index": 13,
}
# The channels and the bytes of a token.
PACKED_SIZES = {"fp8_ds_mla": (576, 656), "fp8_ds_v4": (512, 584), "fp8_ds_index": (128, 132)}


def format_code(argument: str, value: Any, known: dict[str, int] = FORMAT_CODES) -> int:
    """The code of a format given by name, or as a framework's dtype."""
    text = value.__name__ if isinstance(value, type) else str(value)
    if code := known.get(text):
        return code
    text = text.strip().lower().removeprefix("torch.")
    code = known.get(text) or _SPELLINGS.get(text)
    if code is None or code not in known.values():
        raise ValueError(f"{argument} is {value!r}; it must be one of {', '.join(known)}")
    return code


def cache_format_code(value: Any) -> int:
    return 0 if value is None else format_code("cache_format", value, CACHE_FORMAT_CODES)


def cache_format_name(value: Any) -> str:
    code = cache_format_code(value)
    return next(name for name, own in CACHE_FORMAT_CODES.items() if own == code)


BLOCK_CHANNELS = 32
BLOCK_BYTES = {"q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18}


def format_name(argument: str, value: Any) -> str:
    return list(FORMAT_CODES)[format_code(argument, value) - 1]
