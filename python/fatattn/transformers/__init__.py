"""After `register()`, Hugging Face's models take `attn_implementation="fatattn"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attend
from ._batching import admit
from ._cache import Cache
from ._hybrid import serve_linear_layers
from ._masks import make_mask

__all__ = ["Cache", "register"]


def register() -> None:
    AttentionInterface.register("fatattn", attend)
    # Without a mask function, a model passes no mask at all, and padding is lost.
    AttentionMaskInterface.register("fatattn", make_mask)
    admit("fatattn")
    serve_linear_layers("fatattn")
