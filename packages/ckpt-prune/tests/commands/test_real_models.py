"""Published checkpoints, whose files differ in small ways from those that tests can save."""

import prune_models as models
import pytest
import torch

from ckpt_prune import Selection, measure, prune

pytestmark = pytest.mark.hub


def test_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert measure(name).text.parameters == 134_515_008
    prune(name, tmp_path / "out", Selection(drop_layers=[13, 14, 17]))
    models.assert_is_cut_of(tmp_path / "out", models.load(name), [13, 14, 17])


def test_sentence_encoder(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    prune(name, tmp_path / "out", Selection(drop_layers=[2]))
    original, pruned = map(models.tf.AutoModel.from_pretrained, (name, tmp_path / "out"))
    assert measure(name).text.parameters == original.num_parameters()
    with models.skipping(original, [2]):
        torch.testing.assert_close(pruned(models.IDS)[0], original(models.IDS)[0])
    assert (tmp_path / "out/1_Pooling/config.json").is_file()
