import pytest
import torch

from ckpt_run.rounding import int4
from ckpt_run.rounding.feedback import add_products, mirror
from ckpt_run.running.devices import works


def correlated_inputs(width):
    torch.manual_seed(0)
    inputs = torch.randn(512, 24) @ torch.randn(24, width) + 0.5 * torch.randn(512, width)
    inputs[:, 7] *= 20
    return inputs


def test_the_solver_matches_the_papers_one_column_at_a_time_update():
    inputs, weight = correlated_inputs(160), torch.randn(12, 160)
    hessian = inputs.T @ inputs
    parts = int4.gptq(weight, hessian, 32)

    scale, zero = (parts[p].double().repeat_interleave(32, dim=1) for p in ("scale", "zero_point"))
    inverse = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(160)).double().inverse()
    rest, codes = weight.double(), torch.empty(12, 160)
    for k in hessian.diagonal().argsort(descending=True):
        codes[:, k] = (rest[:, k] / scale[:, k] + zero[:, k]).round().clamp(0, 15)
        miss = rest[:, k] - scale[:, k] * (codes[:, k] - zero[:, k])
        rest = rest - torch.outer(miss / inverse[k, k], inverse[k])
        inverse = inverse - torch.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    # float32 may settle a near tie the other way.
    assert (int4.unpack(parts["qdata"]) == codes).float().mean() > 0.98


def test_gptq_errs_far_less_than_rounding_on_the_layers_output():
    inputs, weight = correlated_inputs(128), torch.randn(16, 128)
    calibrated, rounded = (
        (inputs @ (int4.restore_int4(**parts) - weight).T).norm()
        for parts in (int4.gptq(weight, inputs.T @ inputs, 32), int4.round_int4(weight, 32))
    )
    assert calibrated < 0.4 * rounded


@pytest.mark.parametrize("tokens", [0, 1])
def test_too_few_tokens_still_give_sound_weights(tokens):
    inputs, weight = correlated_inputs(64)[:tokens], torch.randn(8, 64)
    inputs[:, :9] = 0
    values = int4.restore_int4(**int4.gptq(weight, inputs.T @ inputs, 32))
    assert (values - weight).norm() < 0.15 * weight.norm()


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_many_strips_and_batches_of_columns_are_right_on_each_device(device):
    if not works(device):
        pytest.skip(f"needs {device}")
    inputs, weight = correlated_inputs(480), torch.randn(200, 480)
    hessian = torch.zeros(480, 480, device=device)
    for tokens in inputs.to(device).split(300):
        add_products(hessian, tokens)
    exact = inputs.double().T @ inputs.double()
    assert (mirror(hessian).cpu() - exact).norm() < 1e-5 * exact.norm()

    def output_error(parts):
        return (inputs @ (int4.restore_int4(**parts).cpu() - weight).T).norm().item()

    here = output_error(int4.gptq(weight.to(device), hessian, 32))
    assert here == pytest.approx(output_error(int4.gptq(weight, exact.float(), 32)), rel=0.03)
    assert here < 0.4 * output_error(int4.round_int4(weight, 32))
