"""Each kernel against the plain product, in float64."""

import pytest
import torch
from torch import nn

from ckpt_run.running import products

needs_onednn = pytest.mark.skipif(not products.HAS_ONEDNN, reason="needs AVX-512 and oneDNN")

LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "repeated": lambda t: t[:1].expand(t.shape),
}


def operands():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 40, 160), torch.randn(130, 160), torch.randn(130)
    x[..., 7] *= 300
    return x, weight, bias


def assert_near(actual, exact, tolerance=1e-6):
    assert actual.shape == exact.shape
    assert (actual.double() - exact).norm() <= tolerance * exact.norm()


def ops_of(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_product_is_the_plain_one_in_any_layout(layout):
    x, weight, bias = map(layout, operands())
    exact = x.double() @ weight.double().T
    assert_near(products.linear(x, weight, bias), exact + bias)
    assert_near(products.matmul(x, weight.T), exact)


@pytest.mark.parametrize("wanted", [[0], [1], [0, 1, 2]])
def test_gradients_are_the_plain_ones(wanted):
    def gradients(linear, dtype):
        given = [t.to(dtype).requires_grad_(i in wanted) for i, t in enumerate(operands())]
        loss = linear(*given).mul_(2).square().sum()
        return torch.autograd.grad(loss, [given[i] for i in wanted])

    exact = gradients(nn.functional.linear, torch.float64)
    for ours, theirs in zip(gradients(products.linear, torch.float32), exact, strict=True):
        assert_near(ours, theirs, 1e-5)


@needs_onednn
def test_the_private_op_is_still_there_and_a_model_uses_it(monkeypatch):
    x, _, _ = operands()
    model = nn.Sequential(nn.Linear(160, 130))
    plain = model(x).double()
    products.use_in(model)
    assert_near(model(x), plain)
    assert "mkldnn::_linear_pointwise" in ops_of(lambda: model(x))
    monkeypatch.setattr(products, "HAS_ONEDNN", False)
    assert "mkldnn::_linear_pointwise" not in ops_of(lambda: model(x))


def test_what_is_not_finite_stays_so():
    x, weight, _ = operands()
    x[0, 0, 0], weight[5, 5] = torch.inf, torch.nan
    assert torch.equal(products.linear(x, weight).isfinite(), (x @ weight.T).isfinite())


def test_rough_products_are_bfloat16_only_with_hardware_for_it(monkeypatch):
    x, weight, _ = operands()
    for hardware, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(products, "HAS_BFLOAT16", hardware)
        with products.rough(x.device):
            result = products.linear(x, weight)
        assert result.dtype == dtype
        assert_near(result, x.double() @ weight.double().T, 1e-2)


@pytest.mark.skipif(not products.HAS_FLOAT16, reason="needs AVX2 and F16C")
def test_a_float16_row_is_summed_in_float32_and_rounded_once():
    # In float16 the first sum would stall at 2,048, the second overflow, and the third lose its 1.
    weight = torch.zeros(3, 4096, dtype=torch.half)
    weight[0], weight[1, :2048], weight[1, 2048:], weight[2, :2049] = 1, 6e4, -6e4, 1
    result = products.half_row(torch.ones(1, 1, 4096), weight, torch.tensor([0.0, 0.0, -2048.0]))
    assert result.tolist() == [[[4096, 0, 1]]]
