"""A layer that runs several times with the same weights, as in ALBERT."""

import pytest
import w8a8_models as models
from w8a8_models import mb

from coreml_w8a8 import quantize
from coreml_w8a8.commands import stages
from coreml_w8a8.search.concessions import Concession, select
from coreml_w8a8.search.tuning import Tuned


@pytest.fixture
def repeated(tmp_path):
    w = models.Weights()

    def build(x):
        weight = mb.const(val=w.normal(64, 64) / models.outliers(), name="shared")
        for use in range(3):
            h = mb.layer_norm(x=x, axes=[-1], gamma=models.outliers())
            x = mb.add(x=x, y=mb.linear(x=h, weight=weight, name=f"use_{use}"))
        return x

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 8, 64)})
    return source, models.write_arrays(tmp_path / "x.npz", (1, 8, 64), 30)


def test_all_uses_are_smoothed_alike_and_the_weight_is_stored_once(repeated, out):
    source, data = repeated
    results = quantize(source, out, data).results
    assert results["int8_share"] == 1 and results["fidelity"]["cosine"] > 0.9995
    assert len({entry["exponent"] for entry in results["inputs"]}) == 1
    assert len(models.ops_of(out, "constexpr_affine_dequantize")) == 1


def test_a_use_that_stays_float16_still_gets_the_factors(repeated, out, monkeypatch):
    def drop_first(choices, *_):
        return Tuned(
            select(choices, [Concession("drop", choices[0].site, 0.0, 1.0)]), correct_biases=True
        )

    monkeypatch.setattr(stages, "tune", drop_first)
    source, data = repeated
    results = quantize(source, out, data).results
    assert results["int8_inputs"] == 2 and results["fidelity"]["cosine"] > 0.9995
