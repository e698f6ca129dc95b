"""A cache that fatattn writes and reads in place, in any of its formats."""

from typing import Any, NoReturn

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import cache_utils

from .._errors import UnsupportedError
from .._types import format_name
from ..torch import append_kv, quantize


class InPlace(int):
    """An offset of zero, by which the mask function knows that attention gets the lengths."""

    window: int | None  # that attention will apply


class Stored:
    """K or V, on its way from a layer of the cache to attention.

    It is no tensor, so that a model which computes with it fails, instead of misreading its bytes.
    """

    def __init__(self, layer: "_Layer", rows: Tensor, like: Tensor) -> None:
        self.rows, self.format, self.window = rows, layer.format, layer.window
        self.lengths = layer.cumulative_length.expand(len(rows))
        self.dtype, self.device = like.dtype, like.device
        self.shape = (*like.shape[:2], rows.shape[1], like.shape[3])

    def to(self, place: Any) -> "Stored":
        """Layers that share K and V ask for it on their own device."""
        if place not in (self.device, self.dtype):
            self._refuse()
        return self

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            'fatattn\'s Cache needs attn_implementation="fatattn", and a model that passes cached '
            "keys and values to attention unchanged"
        )

    __torch_function__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()


class _Layer(cache_utils.StaticLayer):
    """`keys` and `values` are [batch, max_cache_len, heads, row]."""

    keys: Tensor
    values: Tensor
    cumulative_length: Tensor

    def adopt(self, format: str | None, window: int | None, is_first: bool) -> "_Layer":
        self.format, self.window, self._checks_room = format, window, is_first
        self.is_sliding = window is not None
        self._offset = InPlace(0)
        self._offset.window = window
        return self

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.device, self.batch_size = key_states.device, len(key_states)
        self.keys, self.values = (self._room_for(x) for x in (key_states, value_states))
        self.cumulative_length = self.cumulative_length.to(self.device, torch.int32)
        self._first_slots = self.max_cache_len * torch.arange(self.batch_size, device=self.device)
        if not torch.compiler.is_compiling():  # or a CUDA graph would copy them on every step
            for tensor in self.keys, self.values, self.cumulative_length, self._first_slots:
                torch._dynamo.mark_static_address(tensor)
        self.is_initialized = True

    def _room_for(self, states: Tensor) -> Tensor:
        row = states.new_zeros(states.shape[3])
        if self.format:
            row = quantize(row, self.format)
        return row.new_zeros(self.batch_size, self.max_cache_len, states.shape[1], len(row))

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Stored, Stored]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        batch, tokens = keys.shape[0], keys.shape[2]
        if batch != self.batch_size:
            raise ValueError(f"this cache holds {self.batch_size} sequences, but got {batch}")
        if self._checks_room:  # on the device, so that no step waits for it
            has_room = self.cumulative_length <= self.max_cache_len - tokens
            torch._assert_async(has_room, "the cache is full; raise its max_cache_len")
        slots = self._first_slots + self.cumulative_length
        if tokens > 1:
            slots = (slots[:, None] + torch.arange(tokens, device=self.device)).flatten()
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in (keys, values))
        append_kv(k, v, self.keys, self.values, slots, k_format=self.format, v_format=self.format)
        self.cumulative_length.add_(tokens)
        return Stored(self, self.keys, keys), Stored(self, self.values, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self._offset

    def get_seq_length(self) -> Tensor | int:
        # A copy, since some models use it after the update.
        return self.cumulative_length.clone() if self.is_initialized else 0


class _HybridLayer(cache_utils.LinearAttentionAndStaticFullAttentionLayer, _Layer):
    get_seq_length = _Layer.get_seq_length

    def lazy_initialization(self, *states: Tensor, **linear_states: Any) -> None:
        if states:
            _Layer.lazy_initialization(self, *states)
        else:
            super().lazy_initialization(**linear_states)


class Cache(cache_utils.StaticCache):
    """Room for `max_cache_len` tokens a sequence, for a model whose attention is fatattn's.

    `format` is one that `fatattn.quantize` takes, such as "fp8_e4m3", "q8_0" or "q4_0". Without
    it, keys and values keep the model's type.
    """

    def __init__(self, config: Any, max_cache_len: int, format: str | None = None) -> None:
        if not isinstance(max_cache_len, int) or max_cache_len < 1:
            raise ValueError(f"max_cache_len is {max_cache_len!r}; it must be a positive integer")
        # With a static cache, 5.17 cannot drop drafts, and gives some hybrid models wrong logits.
        if Version(transformers.__version__).release < (5, 27):
            raise UnsupportedError(
                f"fatattn's Cache needs transformers 5.27 or later, not {transformers.__version__}"
            )
        if config.is_encoder_decoder:
            raise UnsupportedError("fatattn's Cache is for decoder-only models")
        name = None if format is None else format_name("format", format)
        super().__init__(config, max_cache_len)
        is_first = True
        for index, usual in enumerate(self.layers):
            if isinstance(usual, cache_utils.CacheLayerMixin):
                window = usual.max_cache_len if usual.is_sliding else None
                self.layers[index] = _like(usual, max_cache_len).adopt(name, window, is_first)
                is_first = False


def _like(usual: Any, max_cache_len: int) -> _Layer:
    if type(usual) in (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer):
        return _Layer(max_cache_len)
    if isinstance(usual, cache_utils.LinearAttentionLayer):
        return _HybridLayer(max_cache_len, usual.number_of_states)
    raise UnsupportedError(f"fatattn's Cache has nothing in place of a {type(usual).__name__}")
