"""Each kind of output is judged by a measure that can fail."""

import numpy as np
import pytest
import torch
import w8a8_models as models
from w8a8_models import HALF, mb

from ckpt_run.measuring.differences import OutputLosses
from coreml_w8a8 import quantize
from coreml_w8a8.measuring.targets import find_outputs
from coreml_w8a8.planning.source import open_source


def judged(path, pairs, real=None):
    (target,) = targets = find_outputs(open_source(path), "auto")
    fidelity = OutputLosses(targets, 0.02, 0.997)
    for pair in pairs:
        fidelity.add(*([target.vectors(torch.tensor(side).float(), real)] for side in pair))
    return fidelity.checks()[0]


def test_a_regressor_is_judged_against_the_spread_of_its_scores(tmp_path, out):
    w = models.Weights()
    source = models.save(
        tmp_path / "in.mlpackage",
        lambda x: w.linear(w.linear(x, 64, "a"), 1, "y"),
        {"x": models.floats(1, 64)},
    )
    check = judged(source, [([[score]], [[95]]) for score in (85, 95)])
    assert (check.value, check.passed) == (pytest.approx(1 - 50 / (2 * 25)), False)
    assert not judged(source, [([[20]], [[2000]])]).passed
    results = quantize(source, out, models.write_arrays(tmp_path / "x.npz", (1, 64), 40)).results
    assert 0.997 < results["fidelity"]["cosine"] < 1 and results["int8_inputs"] == 1


@pytest.mark.parametrize(("shape", "axis"), [((1, 2, 5), 1), ((1, 3, 3, 2), -1), ((1, 2, 3, 3), 1)])
def test_kl_runs_along_the_axis_of_the_softmax(tmp_path, shape, axis):
    source = models.save(
        tmp_path / "in.mlpackage",
        lambda x: mb.softmax(x=x, axis=axis),
        {"x": models.floats(*shape)},
    )
    before = np.full(shape, 0.1)
    np.moveaxis(before, axis, 0)[0] = 0.9
    assert judged(source, [(before, 1 - before)]).value == pytest.approx(0.8 * np.log(9))


def test_logits_over_tokens_leave_their_padding_out(tmp_path, rows, out):
    w = models.Weights()

    def build(ids, mask):
        x = w.linear(mb.gather(x=w.normal(models.VOCAB, 64, scale=1), indices=ids), 64, "a")
        x = mb.squeeze(x=w.linear(x, 1, "start"), axes=[-1])
        return mb.select(
            cond=mb.cast(x=mask, dtype="bool"), a=x, b=HALF(-np.inf), name="start_logits"
        )

    source = models.save(tmp_path / "in.mlpackage", build, models.token_inputs())
    assert 0 < quantize(source, out, rows).results["fidelity"]["kl"] < 1e-3
    real = np.arange(models.LENGTH) < 4
    assert judged(source, [(real[None] * 1.0, np.ones((1, models.LENGTH)))], real).value == 0
