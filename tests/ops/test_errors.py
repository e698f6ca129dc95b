"""Bad input gets an error that names the cause, and nothing is written."""

import numpy as np
import pytest

import fatattn
from harness import BF16, ints


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


Q, K = zeros(2, 3, 8, 64), zeros(2, 10, 2, 64)
PACKED = {"q": zeros(6, 8, 64), "out": zeros(6, 8, 64)}


@pytest.mark.parametrize(
    ("changes", "exception", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a NumPy, PyTorch or CuPy array, not list"),
        ({"k": None}, TypeError, "k must be"),
        ({"q": Q.astype("f8")}, TypeError, "q is float64"),
        ({"q": Q.astype(">f4")}, TypeError, "q is >f4"),
        ({"q": Q.astype("i4")}, TypeError, "q is int32; it must be fp16"),
        ({"q": Q[0]}, ValueError, r"q has shape \[3, 8, 64\].*cu_seqlens_q"),
        ({"q": zeros(2, 3, 7, 64)}, ValueError, "7 heads.*not a multiple of k's 2"),
        (
            {"q": zeros(2, 3, 8, 640), "k": zeros(2, 10, 2, 640)},
            ValueError,
            "head size of 640.*576",
        ),
        ({"k": zeros(2, 10, 2, 32)}, ValueError, "k has 32 channels, but q has 64"),
        ({"v": zeros(2, 11, 2, 64)}, ValueError, "only their last axes may differ"),
        ({"k": K[:1], "v": K[:1]}, ValueError, "batch of 1, but q has 2"),
        ({"k": zeros(2, 10, 2, 36, dtype="u1")}, TypeError, "uint8 with k_format given"),
        ({"k_format": "q4_0"}, TypeError, "k_format is q4_0, but k is bf16"),
        ({"k_format": "q3_k"}, ValueError, "k_format is 'q3_k'; it must be one of"),
        (
            {"k": zeros(2, 10, 2, 72, dtype="u1"), "k_format": "q4_0"},
            ValueError,
            "rows of 72 bytes.*take 36 bytes",
        ),
        (
            {"v": zeros(2, 10, 2, 64, dtype="u1"), "v_format": "q8_0"},
            ValueError,
            "rows of 64 bytes.*blocks of 34 bytes",
        ),
        ({"window": (-1, 0)}, ValueError, "window_left is -1"),
        ({"window": 128}, TypeError, r"window must be \(left, right\)"),
        ({"window": (1.5, 0)}, TypeError, r"window\[0\] must be an integer"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"sinks": zeros(2)}, ValueError, r"sinks has shape \[2\]; it must be \[8\]"),
        ({"alibi_slopes": zeros(3, 8)}, ValueError, "alibi_slopes has shape"),
        ({"mask": zeros(3, 9, dtype=bool)}, ValueError, r"does not broadcast to \[2, 8, 3, 10\]"),
        ({"mask": zeros(10, dtype="i4")}, TypeError, "mask is int32"),
        ({"k_scale": zeros(8, dtype="f4")}, ValueError, "one value per KV head"),
        ({"kv_lens": ints([1, 11])}, ValueError, r"kv_lens\[1\] is 11; it must be from 0 to 10"),
        ({"kv_lens": ints([1])}, ValueError, "kv_lens has shape"),
        ({"kv_lens": zeros(2)}, TypeError, "kv_lens is bf16; it must be int32"),
        ({"page_table": ints([[0], [2]])}, ValueError, r"page_table\[1, 0\] is 2.*2 pages"),
        (
            {"page_table": ints([[0], [1]]), "cu_seqlens_k": ints([0, 1, 2])},
            ValueError,
            "cannot both",
        ),
        ({**PACKED, "cu_seqlens_q": ints([0, 4, 3])}, ValueError, "must not decrease"),
        ({**PACKED, "cu_seqlens_q": ints([0, 4, 7])}, ValueError, "the 6 packed tokens"),
        (
            {**PACKED, "cu_seqlens_q": ints([0, 4, 6]), "mask": zeros(3, 10)},
            ValueError,
            "4 queries",
        ),
        ({"causal": "False"}, TypeError, "causal must be True or False, not 'False'"),
        ({"causal": np.str_("no")}, TypeError, "causal must be True or False"),
        ({"return_lse": [False]}, TypeError, "return_lse must be True or False"),
        ({"k_scale": 0.0}, ValueError, "k_scale is 0"),
        ({"v_scale": 1e-60}, ValueError, "v_scale is 0"),
        ({"k_scale": np.array([1, 0], "f4")}, ValueError, "k_scale is 0 for head 1"),
        ({"v_scale": np.array([np.nan], "f4")}, ValueError, "v_scale is nan for head 0"),
        ({"out": zeros(2, 3, 8, 32)}, ValueError, "out has shape"),
        ({"out": Q.astype("f4")}, TypeError, "out is fp32; it must be bf16"),
        ({"out": np.broadcast_to(Q, Q.shape)}, ValueError, "out is read-only"),
        ({"out": Q}, ValueError, "out must not share memory"),
        ({"stream": "default"}, TypeError, "stream must be"),
        ({"options": {"tier": "cpu"}}, TypeError, "options must be fatattn.Options"),
        (
            {"options": fatattn.Options(tier="mma")},
            fatattn.UnsupportedError,
            "arrays are on the CPU",
        ),
    ],
)
def test_attention(changes, exception, message):
    out = np.full(Q.shape, 7, BF16)
    with pytest.raises(exception, match=message):
        fatattn.attention(**{"q": Q, "k": K, "v": K, "out": out, **changes})
    assert (out == 7).all()


LSE = zeros(2, 3, 8, dtype="f4")
SLOTS = ints([0, 1, 2])


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: fatattn.quantize(zeros(4, 40), "q4_0"), ValueError, "40 channels.*multiple of 32"),
        (lambda: fatattn.quantize(zeros(), "fp16"), ValueError, "at least one axis"),
        (lambda: fatattn.quantize(zeros(*[1] * 7), "fp16"), ValueError, "7 axes"),
        (
            lambda: fatattn.dequantize(zeros(4, 35, dtype="u1"), "q8_0"),
            ValueError,
            "35 bytes.*34 bytes",
        ),
        (lambda: fatattn.dequantize(zeros(34, dtype="u1"), "q8_0", "e4m3"), TypeError, "dtype is"),
        (
            lambda: fatattn.append_kv(K[0, :3], K[0, :3], K, K, SLOTS[:2]),
            ValueError,
            "one slot per token",
        ),
        (lambda: fatattn.append_kv(Q[0], Q[0], K, K, SLOTS), ValueError, "k_cache has 2 heads"),
        (lambda: fatattn.append_kv(K[0, :3], K[0, :3], K, K, SLOTS, k_scale=0), ValueError, "zero"),
        (
            lambda: fatattn.append_kv(
                K[0, :3], K[0, :3], K.copy(), K.copy(), SLOTS, v_scale=zeros(2, dtype="f4")
            ),
            ValueError,
            "v_scale is 0 for head 0",
        ),
        (lambda: fatattn.mla(Q, K[:, :, 0], scale=1, causal="0"), TypeError, "causal must be"),
        (
            lambda: fatattn.kda(K, K, K, K, K[..., 0], normalize_qk="no"),
            TypeError,
            "normalize_qk must",
        ),
        (lambda: fatattn.merge([], []), ValueError, "one or more"),
        (lambda: fatattn.merge([Q, Q], [LSE]), ValueError, "not 1 for 2"),
        (lambda: fatattn.merge([Q, Q[:1]], [LSE, LSE]), ValueError, "same shape"),
        (lambda: fatattn.merge([Q], [LSE.swapaxes(1, 2)]), ValueError, "lses has shape"),
        (lambda: fatattn.explain("softmax"), ValueError, "operation is 'softmax'"),
        (lambda: fatattn.Options(tier="fast"), ValueError, "tier is 'fast'"),
        (lambda: fatattn.Options(as_arch="ampere"), ValueError, "as_arch is 'ampere'"),
        (lambda: fatattn.Options(splits=0), ValueError, "from 1 to 1024"),
        (
            lambda: fatattn.quantize(K, "q8_0", options=fatattn.Options(splits=1025)),
            ValueError,
            "splits is 1025",
        ),
        (
            lambda: fatattn.quantize(K, "q8_0", options=fatattn.Options(as_arch=35)),
            ValueError,
            "as_arch is 35",
        ),
        (lambda: fatattn.Options(strict="no"), TypeError, "strict must be"),
    ],
)
def test_other_calls(call, exception, message):
    with pytest.raises(exception, match=message):
        call()
