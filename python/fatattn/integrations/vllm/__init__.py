"""vLLM's plug-in, for `--attention-backend FATATTN` or `FATATTN_MLA`. Tried with vLLM 0.36."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in every process, whichever back end is chosen, so it only adds names."""
    try:
        from ._names import add_names
    except ImportError:  # an older vLLM must still start
        return
    add_names()
