"""An array that is written may interleave with the others, but shares no byte with them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import fatattn
from harness import assert_matches, ints, kda_problem, randn, same_bits

views = st.tuples(st.integers(0, 60), st.tuples(*[st.integers(-14, 14)] * 3))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(shape=st.tuples(*[st.integers(1, 4)] * 3), source=views, target=views)
def test_exactly_the_views_that_share_a_byte_are_refused(shape, source, target):
    def view(memory, offset, strides):
        return as_strided(memory[130 + offset :], shape, [memory.itemsize * n for n in strides])

    memory = np.arange(400, dtype=np.float32)
    read, written = (view(np.arange(400), *each) for each in (source, target))
    is_sound = np.unique(written).size == written.size and (
        (read == written).all() or not np.isin(written, read).any()
    )
    if is_sound:
        assert (
            fatattn.quantize(view(memory, *source), "fp32", out=view(memory, *target)) == read
        ).all()
    else:
        with pytest.raises(ValueError, match=r"share|broadcast"):
            fatattn.quantize(view(memory, *source), "fp32", out=view(memory, *target))
        assert (memory == np.arange(400)).all()


def test_results_may_be_a_slice_of_the_fused_inputs(rng):
    fused = randn(rng, 2, 9, 4, 2, 64)
    q, k, v, out = np.moveaxis(fused, 2, 0)
    assert_matches(fatattn.attention(q, k, v, out=out), None, q, k, v)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks"])
def test_attention(rng, name):
    memory = randn(rng, 1024)
    arguments = dict(zip("qkv", randn(rng, 3, 1, 4, 2, 64), strict=True))
    shape = {"mask": (4, 4), "sinks": (2,)}.get(name, (1, 4, 2, 64))
    arguments[name] = memory[511 : 511 + np.prod(shape)].reshape(shape)
    with pytest.raises(ValueError, match=f"out must not share memory with {name}$"):
        fatattn.attention(**arguments, out=memory[:512].reshape(1, 4, 2, 64))


def test_mla(rng):
    q, cache = randn(rng, 1, 1, 2, 576), randn(rng, 1, 9, 576)
    with pytest.raises(ValueError, match="out must not share memory with cache"):
        fatattn.mla(q, cache, scale=1, out=cache[:, None, 3:5, 64:])
    with pytest.raises(ValueError, match="out must not share memory with q"):
        fatattn.mla(q, cache, scale=1, out=q[..., 8:520])


def test_kda(rng):
    arguments, pool = kda_problem(rng, 9, dim=64, batch=2), randn(rng, 3, 2, 64, 64, dtype="f4")
    before = pool.copy()
    for final in (pool[1:], pool[:2].swapaxes(2, 3)):
        with pytest.raises(
            ValueError, match="final_state must not share memory with initial_state"
        ):
            fatattn.kda(**arguments | {"initial_state": pool[:2], "final_state": final})
    with pytest.raises(ValueError, match="final_state must not share memory with a_log"):
        fatattn.kda(**arguments | {"a_log": pool[1, 0, 0, :2], "final_state": pool[:2]})
    assert same_bits(pool, before)
    values = randn(rng, 2, 10, 2, 64)
    with pytest.raises(ValueError, match="out must not share memory with v"):
        fatattn.kda(**arguments | {"v": values[:, 1:], "out": values[:, :-1]})


def test_merge_may_write_to_one_of_its_parts(rng):
    outs, lses = randn(rng, 3, 5, 64), randn(rng, 3, 5, dtype="f4")
    expected, _ = fatattn.merge(outs, lses)
    with pytest.raises(ValueError, match="out must not share memory with outs"):
        fatattn.merge(outs, lses, out=outs.reshape(15, 64)[1:6])
    assert same_bits(fatattn.merge(outs, lses, out=outs[1])[0], expected)


def test_append_may_copy_a_page_but_not_onto_itself(rng):
    k_cache, v_cache = np.moveaxis(randn(rng, 3, 4, 2, 2, 64), 2, 0)
    fatattn.append_kv(k_cache[0], v_cache[0], k_cache, v_cache, ints([8, 9, 10, 11]))
    assert same_bits(k_cache[2], k_cache[0]) and same_bits(v_cache[2], v_cache[0])
    with pytest.raises(ValueError, match="slot 1 of k_cache must not share memory with k"):
        fatattn.append_kv(k_cache[0], v_cache[0], k_cache, v_cache, ints([1, 2, 3, 4]))

    k, v = randn(rng, 2, 1, 2, 64)
    with pytest.raises(ValueError, match="v_cache must not share memory with k_cache"):
        fatattn.append_kv(k, v, k_cache, k_cache, ints([0]))
    fatattn.append_kv(k, k[..., :32], k_cache, k_cache[..., :32], ints([0]))
    assert same_bits(k_cache[0, 0], k[0])


@pytest.mark.gpu
def test_a_workspace_is_written_too(rng):
    torch = pytest.importorskip("torch")
    memory = torch.zeros(1 << 24, dtype=torch.float16, device="cuda")
    q = memory[:128].view(1, 1, 2, 64)
    with pytest.raises(ValueError, match="workspace must not share memory with q"):
        fatattn.attention(q, q, q, workspace=memory)
