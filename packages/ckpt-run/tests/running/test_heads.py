import pytest
import torch

from ckpt_run.model.pooling import Module, Pooling
from ckpt_run.running.heads import Pooler


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [3]),
        ({"pooling_mode": "weightedmean"}, [(1 + 2 * 6 + 3 * 2) / 6]),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, [6, 2]),
        ({"pooling_mode": ["cls", "mean_sqrt_len_tokens"]}, [1, 9 / 3**0.5]),
    ],
)
def test_pooling_modes(config, expected):
    pool = Pooler(Pooling((Module("Pooling", config),)))
    assert pool(torch.tensor([[[1.0], [6], [2]]]))[0].tolist() == pytest.approx(expected)
