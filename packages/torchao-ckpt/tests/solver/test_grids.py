"""Each grid against what theory allows, and the choice among them."""

import pytest
import torch

from ckpt_run.format.packing import unpack
from ckpt_run.format.tiered_values import hadamard
from ckpt_run.rounding.feedback import Feedback
from torchao_ckpt.solver.grids import Int4, Int8, Palette, Sample, Slab
from torchao_ckpt.solver.row_feedback import RowFeedback
from torchao_ckpt.solver.widths import choose_sparingly, choose_widths


def normal_slab(width=2048):
    torch.manual_seed(0)
    return Slab(torch.randn(64, width), torch.ones(64), torch.ones(width))


def int4_values(parts, block):
    codes = torch.from_numpy(unpack(parts["qdata"].numpy(), 4, 2 * parts["qdata"].shape[1])).float()
    return (codes - 16 * (codes > 7)) * parts["scale"].float().repeat_interleave(block, 1)


@pytest.mark.parametrize(("bits", "best"), [(3, 0.03455), (4, 0.009501), (6, 0.000644)])
def test_a_palette_of_normal_values_is_as_good_as_lloyd_and_maxs(bits, best):
    slab = normal_slab()
    grid = Palette(bits, Sample(lambda: slab))
    assert grid.errors(slab).mean() / 2048 == pytest.approx(best, rel=0.06)
    parts, values = grid.round(slab, Feedback.of(torch.eye(2048)))
    places = unpack(parts["qdata"].numpy(), bits, 2048).astype(int)
    restored = grid.shared_parts()["palette"][0].float()[places] * parts["scale"][:, None]
    assert (restored - slab.values).square().mean().item() == pytest.approx(best, rel=0.06)
    assert parts["scale"].min() >= 1 and torch.equal(values, restored)


def test_a_huge_weight_past_the_palettes_end_does_not_wreck_its_row():
    usual, slab = normal_slab(512), normal_slab(512)
    inputs = torch.randn(2048, 512)
    inputs[:, 0] *= 30
    slab.values[7, 0] = 100
    rotation = torch.block_diag(*[torch.from_numpy(hadamard(16))] * 32)
    values, inputs = slab.values @ rotation, inputs @ rotation
    feedback = Feedback.of(inputs.T @ inputs)
    slab = Slab(values, slab.row_costs, feedback.importance)
    _, rounded = Palette(4, Sample(lambda: usual)).round(slab, feedback)
    errors = (inputs @ (rounded - values).T).norm(dim=0) / values.norm(dim=1)
    assert errors[7] < 3 * errors.median()


@pytest.mark.parametrize("grid", [Int4(32), Int8()])
def test_later_rows_take_back_what_earlier_ones_lost_where_the_head_looks(grid):
    values, columns = normal_slab(64).values.repeat(4, 1) + torch.randn(256, 64), torch.ones(64)
    gradients = torch.randn(4096, 4) @ torch.randn(4, 256) + 0.2 * torch.randn(4096, 256)
    costs, feedback = gradients.square().sum(0), Feedback.of(torch.eye(64), block=32)

    def round_group(rows, aims):
        return grid.round(Slab(aims, costs[rows], columns), feedback)

    def loss(parts):
        if grid == Int8():
            stored = parts["qdata"] * parts["scale"].float()[:, None]
        else:
            stored = int4_values(parts, 32)
        return (gradients @ (stored - values)).square().sum()

    between = RowFeedback(costs, gradients.T.corrcoef())
    assert loss(between.round(values, round_group)) < 0.2 * loss(round_group(..., values)[0])
    assert between.costs.sum() < 0.3 * costs.sum()


@pytest.mark.parametrize("block", [32, 64, 128])
def test_int4_errs_as_predicted_and_less_than_a_scale_from_the_peak(block):
    slab, grid = normal_slab(), Int4(block)
    parts, _ = grid.round(slab, Feedback.of(torch.eye(2048), block=block))
    error = (int4_values(parts, block) - slab.values).square().sum()
    assert grid.errors(slab).sum().item() == pytest.approx(error.item(), rel=0.15)
    blocks = slab.values.view(-1, block)
    steps = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    assert error < 0.92 * ((blocks / steps).round().clamp(-8, 7) * steps - blocks).square().sum()


def test_int4_feeds_errors_back_within_and_between_blocks_and_keeps_zeros():
    slab = normal_slab(128)
    slab.values[3], slab.values[5, 32:64] = 0, 0
    inputs = torch.randn(512, 24) @ torch.randn(24, 128) + 0.3 * torch.randn(512, 128)
    fed, plain = (
        int4_values(Int4(32).round(slab, Feedback.of(hessian, block=32))[0], 32) - slab.values
        for hessian in (inputs.T @ inputs, torch.eye(128))
    )
    assert (inputs @ fed.T).norm() < 0.4 * (inputs @ plain.T).norm()
    assert not fed[3].any()


def test_widths_go_where_they_save_most():
    options = {
        ("dull", 0): {3: (30, 1.0), 4: (40, 0.25), 8: (80, 0.0)},
        ("sharp", 0): {3: (30, 64.0), 4: (40, 16.0), 8: (80, 0.0)},
    }
    found = [list(choose_widths(options, spare).values()) for spare in (9, 10, 20, 50, 60)]
    assert found == [[3, 3], [3, 4], [4, 4], [3, 8], [4, 8]]


def test_a_scarce_choice_goes_where_it_gains_most():
    options = {
        (name, 0): {"narrow": (10, loss), "split": (12, loss / 10), "wide": (20, 0.0)}
        for name, loss in (("a", 1.0), ("b", 5.0), ("c", 3.0))
    }
    chosen = choose_sparingly(
        options, 6, "split".__eq__, lambda c: [*c.values()].count("split") < 3
    )
    assert list(chosen.values()) == ["narrow", "split", "split"]
