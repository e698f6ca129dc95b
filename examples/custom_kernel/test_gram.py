import pytest
import torch

import gram


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("tier", "shape"), [("mma", (48, 80)), ("simt", (50, 77))])
def test_each_kernel(tier, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).half().cuda()
    assert (gram.gram(x, tier=tier) - x.double() @ x.double().T).abs().max() < 1e-3


def test_selection_needs_no_gpu():
    assert "tier mma" in gram.explain(torch.ones(64, 64).half(), as_arch=120)
    assert "multiples of 16" in gram.explain(torch.ones(64, 65).half(), as_arch=120)
