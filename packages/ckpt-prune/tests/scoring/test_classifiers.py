"""A model with a trained head is judged on its logits, against figures from transformers."""

import prune_models as models
import pytest
import torch
from prune_files import run

from ckpt_prune.commands.reports import cut_summary

ROWS = torch.randint(3, 90, (24, 10), generator=torch.Generator().manual_seed(0))


def save(folder, auto, family, **settings):
    base = models.build(family, num_hidden_layers=3, **settings)
    model = auto.from_config(base.config).eval().requires_grad_(False)
    model.base_model.load_state_dict(base.base_model.state_dict(), strict=False)
    for name, parameter in model.named_parameters():
        if name.startswith(("classifier", "score", "bert.pooler")):
            parameter.mul_(10)
    model.save_pretrained(folder / "in")
    models.write_rows(folder / "rows", ROWS.tolist())
    flags = ("--calib", folder / "rows", "--drop", 1, "-o", folder / "out")
    return model, ("prune", folder / "in", *flags)


@pytest.mark.parametrize(
    ("head", "family", "settings"),
    [
        ("Sequence", "bert", {}),
        ("Token", "bert", {}),
        ("Sequence", "llama", {"pad_token_id": None}),
    ],
)
def test_the_search_and_the_check_go_by_the_logits(tmp_path, capsys, head, family, settings):
    auto = getattr(models.tf, f"AutoModelFor{head}Classification")
    model, cut = save(tmp_path, auto, family, num_labels=3, **settings)
    results = run(capsys, *cut, "--max-kl", 10).json["results"]
    pruned = auto.from_pretrained(tmp_path / "out").requires_grad_(False)
    p, q = (
        torch.cat([side(row[None]).logits for row in ROWS[5::6]]).log_softmax(-1)
        for side in (model, pruned)
    )
    expected = pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=2e-3)
    assert results["fidelity"]["kl"] == expected
    tried = [
        c[state] for c in results["scoring"]["candidates"] for state in ("unrepaired", "repaired")
    ]
    assert min(figures["kl"] for figures in tried if figures) == expected
    assert "cosine" in results["fidelity"] and "held-out cosine" not in cut_summary(results)
    assert {"held-out KL", "held-out top-1"} <= set(cut_summary(results))
    assert "kl is" in run(capsys, *cut, "--max-kl", 1e-9, "--force").err


def test_a_lone_score_has_no_kl(tmp_path, capsys):
    _, cut = save(tmp_path, models.tf.AutoModelForSequenceClassification, "bert", num_labels=1)
    assert "--max-kl" in run(capsys, *cut, "--max-kl", 1).error(2)
    assert set(run(capsys, *cut).json["results"]["fidelity"]) == {"cosine"}
