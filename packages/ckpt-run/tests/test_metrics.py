"""The fidelity measures against PyTorch's own."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ckpt_run.metrics import CosineMetrics, LogitMetrics, ScoreMetrics, cosine, kl_divergence
from manifest_common.errors import InputError


def test_logit_metrics_match_pytorch():
    torch.manual_seed(0)
    a = 5 * torch.randn(2, 9, 50_000, dtype=torch.float64)
    b = a + 0.3 * torch.randn_like(a)
    ids = torch.randint(50_000, (2, 9))
    metrics = LogitMetrics()
    for row in range(2):
        metrics.add(a[row].numpy(), b[row].numpy(), ids[row].numpy())

    def perplexity(logits):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp().item()

    kl = F.kl_div(b.log_softmax(-1), a.log_softmax(-1), reduction="sum", log_target=True) / 18
    expected = {
        "kl": kl.item(),
        "top1": (a.argmax(-1) == b.argmax(-1)).double().mean().item(),
        "perplexity": perplexity(b),
        "reference_perplexity": perplexity(a),
    }
    assert metrics.as_dict() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_broken_candidate_passes_no_limit(bad):
    metrics = LogitMetrics()
    metrics.add([[2.0, 1.0]], [[bad, 1.0]])
    assert (metrics.kl, metrics.top1) == (math.inf, 0)
    assert cosine([2.0, 1.0], [bad, 1.0]) == -1


def test_classes_that_both_rule_out_are_ignored():
    assert kl_divergence([[1.0, -np.inf, 2.0]], [[2.0, -np.inf, 3.0]]) == [0]


def test_cosines():
    metrics = CosineMetrics()
    metrics.add([[1, 0], [0, 0], [1, 0], [1, 1]], [[3, 0], [0, 0], [0, 0], [-1, -1]])
    assert metrics.as_dict() == pytest.approx({"cosine": 0.25, "min_cosine": -1})


def test_nothing_measured_is_not_a_pass_and_shapes_must_agree():
    assert math.isnan(LogitMetrics().kl) and math.isnan(CosineMetrics().mean)
    with pytest.raises(InputError, match="shapes"):
        kl_divergence(np.ones((2, 3)), np.ones((1, 3)))


def test_scores_are_judged_by_their_error_against_their_spread():
    metrics = ScoreMetrics()
    metrics.add([[1.0], [3.0]], [[1.5], [3.5]])
    assert metrics.as_dict() == {"cosine": 1 - 0.25 / 2}
    metrics.add([[1.0]], [[math.nan]])
    assert metrics.mean == -1
