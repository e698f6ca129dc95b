from typing import Any

import _gram

FallbackWarning = _gram.FallbackWarning


def gram(x: Any, **options: Any) -> Any:
    """x @ x.T in float32, of a float16 matrix. The options are tier, as_arch and strict."""
    out = _gram.new_empty(x, x.shape[:1] * 2, "float32")
    _gram.run(x, out, **options)
    return out


def explain(x: Any, **options: Any) -> str:
    """Which kernel that call gets, and why."""
    return str(_gram.explain(x, _gram.new_empty(x, x.shape[:1] * 2, "float32"), **options))
