"""Encoders keep their inputs. On Apple's runtime, against transformers."""

import numpy as np
import pytest
import torch
from coreai_runs import predict
from w8a8_encoders import checkpoint, sentence_transformer

from coreml_run import open_package
from coreml_w8a8 import convert

IDS = [5, 9, 70, 3, 44, 8, 21]


@pytest.mark.parametrize(
    ("family", "task", "lengths", "target"),
    [
        ("albert", "answer", [12], "gpu"),
        ("camembert", "classify", [8, 12], "neural-engine"),
        ("deberta-v2", "classify-tokens", [8, 12], "gpu"),
        ("modernbert", "classify", [8, 12], "gpu"),
        ("mpnet", "classify-tokens", [12], "neural-engine"),
    ],
)
def test_at_each_length(family, task, lengths, target, tmp_path):
    model, package = checkpoint(tmp_path / "m", family, task), tmp_path / "x.mlpackage"
    convert(tmp_path / "m", package, seq_len=lengths, target=target, verify=False)
    with torch.no_grad():
        expected = model(torch.tensor([IDS]))
    calls = []
    for length in lengths:
        mask = np.arange(length)[None] < len(IDS)
        zeros = dict.fromkeys(open_package(package).function().inputs, 0 * mask)
        calls.append(zeros | {"input_ids": [np.resize(IDS, length)], "attention_mask": mask})
    for found in predict(package, *calls):
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name][0, : values.shape[1]], values[0], atol=0.03)


@pytest.mark.parametrize("target", ["gpu", "neural-engine"])
def test_a_decoder_as_an_embedder_of_two_lengths(target, tmp_path):
    model = checkpoint(tmp_path / "m", "qwen3", num_hidden_layers=1)
    sentence_transformer(tmp_path / "m", {"pooling_mode": "lasttoken"})
    package = tmp_path / "x.mlpackage"
    convert(tmp_path / "m", package, seq_len=[8, 12], target=target, verify=False)
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).last_hidden_state[:, -1]
    (found,) = predict(package, {"input_ids": [[*IDS, 0]], "attention_mask": [[1] * 7 + [0]]})
    np.testing.assert_allclose(found["embedding"], expected, atol=0.03)
