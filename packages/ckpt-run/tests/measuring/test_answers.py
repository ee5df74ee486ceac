"""An extractive model is judged on where it puts an answer's start and end."""

import pytest
import torch
import transformers

from ckpt_run.measuring.reference import Reference
from manifest_common import Row, open_checkpoint


def test_the_kl_of_an_answer_is_over_the_tokens_of_its_row(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=100, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForQuestionAnswering(config).eval()
    model.save_pretrained(tmp_path)
    ids = list(range(1, 100))  # more than one slab
    with torch.no_grad():
        output = model(torch.tensor([ids]))
    logits = torch.cat([output.start_logits, output.end_logits])
    # The same change to a token's two logits would escape a softmax over those two.
    moved = logits + torch.linspace(0, 1, len(ids))
    expected = (logits.softmax(1) * (logits.log_softmax(1) - moved.log_softmax(1))).sum(1).mean()

    reference = Reference(open_checkpoint(tmp_path))
    found = reference.measure([Row(ids, [1] * len(ids))], lambda _: [moved.T.numpy()])
    assert (reference.task, found.kl) == ("answer", pytest.approx(float(expected), rel=1e-3))
