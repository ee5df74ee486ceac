"""`ckpt-run sample`, and its cache on disk against transformers' own."""

import json
from types import SimpleNamespace

import pytest
import torch
from ckpt_models import save_tiny, save_tokenizer, tiny, token_ids
from tokenizers import Tokenizer

from ckpt_run import cli, sample, sample_rows
from ckpt_run.sampling.attending import StackedQueries
from ckpt_run.sampling.spooled_cache import new_cache
from manifest_common import ToolError, open_checkpoint, read_rows


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "gpt2", "bloom", "qwen3.5"])
@torch.no_grad()
def test_the_cache_on_disk_and_stacked_queries_change_no_logit(family):
    model, ids = tiny(family, torch.float32), token_ids(3, 9)
    cache = new_cache(model, torch.device("cpu"))
    with StackedQueries():
        steps = [model(input_ids=ids[:, [i]], cache=cache, use_cache=True).logits for i in range(9)]
    torch.testing.assert_close(torch.cat(steps, 1), model(ids).logits, atol=1e-4, rtol=0)
    assert any(type(layer).__name__ == "_SpooledLayer" for layer in cache.layers)


def test_half_the_rows_are_chats_in_the_template_and_the_rest_have_no_markers(tmp_path):
    folder = save_tokenizer(save_tiny(tmp_path, max_position_embeddings=256))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [
        tokenizer.decode(row.input_ids, False) for row in sample_rows(open_checkpoint(folder), 8)
    ]
    assert {len(text) for text in texts} == {160} and len(set(texts)) == 8
    assert not any(set("~^") & set(text) for text in texts[::2])
    for chat in texts[1::2]:
        turns = chat.split("^")[1:-1]  # a long first question loses its start
        roles = [turn.partition(": ")[0] for turn in turns]
        assert roles == (["~assistant", "~user"] * 20)[: len(roles)]
        assert "^~assistant: " in chat
        assert all(turn.count("~") == 1 for turn in turns)


def test_the_text_is_the_models_own(tmp_path):
    model = tiny(dtype=torch.float32)
    model.model.norm.weight.data *= 30  # nearly greedy
    model.save_pretrained(tmp_path)
    rows = sample_rows(open_checkpoint(save_tokenizer(tmp_path, None)), 84, 40)[76:]  # unled
    ids = torch.tensor([row.input_ids for row in rows])
    with torch.no_grad():
        best = model(ids).logits[:, :-1, 3:].topk(3).indices + 3
    assert (best == ids[:, 1:, None]).any(-1).float().mean() > 0.85


def test_a_file_and_a_pipe_get_the_same_seeded_rows(tmp_path, capsys):
    folder = save_tokenizer(save_tiny(tmp_path / "model"))
    manifest = sample(folder, tmp_path / "rows.jsonl", samples=3, seq_len=20, seed=7)
    assert (
        read_rows(tmp_path / "rows.jsonl").fingerprint
        == manifest.results["tokenizer"]["fingerprint"]
    )
    printed = []
    for seed in "78":
        capsys.readouterr()
        assert cli.main(["sample", str(folder), "--samples=3", "--seq-len=20", "--seed", seed]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == (tmp_path / "rows.jsonl").read_text() != printed[1]
    assert [len(json.loads(line)["input_ids"]) for line in printed[1].splitlines()] == [20] * 3
    assert cli.main(["sample", str(folder), "--seq-len=65"]) == 2


def test_an_encoder_writes_nothing(tmp_path):
    with pytest.raises(ToolError, match="calib-data build"):
        sample_rows(open_checkpoint(save_tokenizer(save_tiny(tmp_path, "bert"))))


def test_a_cache_that_will_not_fit_is_refused_where_it_would_go(tmp_path, monkeypatch):
    folder = save_tokenizer(save_tiny(tmp_path / "model"))
    cache = (
        2 * 7 * 40 * 2 * 32 * 4
    )  # layers, unfinished rows, tokens, keys and values of 32 float32
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=cache - 1))
    with pytest.raises(ToolError, match=r"temporary folder .* 140\.0 KiB needed"):
        sample_rows(open_checkpoint(folder), 8, 40)
    with pytest.raises(ToolError, match=r"rows\.jsonl: the disk is too full"):
        sample(folder, tmp_path / "rows.jsonl", samples=8, seq_len=40)
