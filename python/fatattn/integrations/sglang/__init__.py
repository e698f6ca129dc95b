"""SGLang's plug-in, for `--attention-backend fatattn`. Tried with SGLang 1.0."""

from typing import Any

__all__ = ["register"]


def _create(runner: Any) -> Any:
    from ._backend import Backend

    return Backend(runner)


def register() -> None:
    """SGLang calls this in every process, whichever back end is chosen, so it only adds a name."""
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    register_attention_backend("fatattn")(_create)
    add_attention_backend_choices(["fatattn"])
