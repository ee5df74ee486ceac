"""The share of right answers. The reference is transformers' `generate`, or a scripted model."""

import json

import numpy as np
import pytest
import torch
import transformers
from ckpt_models import VOCAB, save_tiny, save_tokenizer

from ckpt_run.cli import main
from ckpt_run.measuring.answering import Answerer, grade_answers
from ckpt_run.measuring.comparison import compare_checkpoints
from ckpt_run.measuring.expected import IDLE, LEAD_IN
from ckpt_run.measuring.reference import Reference
from ckpt_run.model.opening import open_model
from ckpt_run.running.following import greedy, logits_from, sharing_order
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.session import CheckpointSession
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row, ToolError
from manifest_common.model.source import ModelSource

CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Ely", "days": 2}}</tool_call>'
OTHER = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
BARE = '{"name": "tide", "parameters": {"port": "Ely"}}'
END = 2


class Scripted:
    """A session that answers `?` with its reply, and with `x` once it is led off that."""

    context, rope_switch, rewinds_freely = 4096, None, True

    def __init__(self, tokenizer, reply):
        self.tokens, self.calls, self.fed = (), 0, 0
        self._reply = tokenizer.encode(reply + "^")
        self._ask, self._filler = tokenizer.encode("?x")

    def rewind(self, position):
        self.tokens = self.tokens[:position]

    def logits(self, ids, skip=0):
        first = len(self.tokens) + skip
        self.tokens += tuple(ids)
        self.calls, self.fed = self.calls + 1, self.fed + len(ids)
        yield np.eye(VOCAB)[[self._next(end + 1) for end in range(first, len(self.tokens))]]

    def _next(self, length):
        said = list(self.tokens[:length])
        said = said[length - said[::-1].index(self._ask) :] if self._ask in said else None
        follows = said is not None and said == self._reply[:-1][: len(said)]
        return self._reply[len(said)] if follows else self._filler


@pytest.fixture
def tokenizer(tmp_path):
    return ModelTokenizer(ModelSource(save_tokenizer(tmp_path)))


def chat(tokenizer, prompt, answer):
    ids = tokenizer.encode(f"{prompt}?{answer}^")
    return Row(ids, [1] * len(ids), answers=((len(prompt) + 1, len(ids)),))


def attempt(tokenizer, expected, reply):
    session = Scripted(tokenizer, reply)
    side = Answerer(session, tokenizer, [chat(tokenizer, "q", expected)])
    return side.attempts({0: [0]})[0, 0].right, session.calls


@pytest.mark.parametrize(
    ("expected", "reply", "right"),
    [
        (CALL, '<tool_call>{"arguments":{"days":2.0,"port":"Ely"},"name":"tide"}</tool_call>', 1),
        (CALL, f"One moment.\n{CALL}\n", True),
        (f"One moment. {CALL}", CALL, True),
        (CALL + OTHER, OTHER + CALL, True),
        (CALL, f"<think>{'hm ' * 100}</think>{CALL}", True),
        (f"a port</think>{CALL}", f"{'hm ' * 100}</think>{CALL}", True),
        ("<think>so</think> 42", "<think>thus</think>42 ", True),
        ("yes", " yes\n", True),
        (BARE, f"<|python_tag|>{BARE}", True),  # as Llama 3 writes it
        (f"a{' ' * 40}b", f" a{' ' * 40}b", True),
        (CALL, CALL + CALL, False),
        (CALL + OTHER, CALL, False),
        (CALL, CALL.replace("2", '"2"'), False),
        (CALL, CALL.removesuffix("</tool_call>"), False),
        (CALL, f"<think>{CALL}</think>no", False),
        ("yes", "yes, and", False),
        ("yes", "ye", False),
        ("yes", "", False),
    ],
)
def test_what_counts_as_the_expected_answer(tokenizer, expected, reply, right):
    assert attempt(tokenizer, expected, reply)[0] == right


@pytest.mark.parametrize(
    ("expected", "reply", "most_calls"),
    [
        (CALL, CALL, 1),
        ("word " * 100, "word " * 50 + "other " * 50, 1),
        (f"<think>a</think>{'word ' * 100}", f"<think>{'b' * 300}</think>", 1),
        (CALL, CALL.replace("tide", "tidy"), 2),
        (CALL, "no " * 300, LEAD_IN + 1),
        ("yes", " " * 600, IDLE + 1),
    ],
    ids=["exact", "text", "thought", "wrong-name", "no-call", "only-space"],
)
def test_no_more_is_decoded_than_the_verdict_needs(tokenizer, expected, reply, most_calls):
    right, calls = attempt(tokenizer, expected, reply)
    assert right == (expected == reply)
    assert calls <= most_calls


def test_each_shared_start_is_run_once_in_any_order_of_rows(tokenizer):
    rows = [chat(tokenizer, "ab"[n % 2] * 500 + str(n), "yes") for n in range(8)]
    sides = [Answerer(Scripted(tokenizer, "yes"), tokenizer, rows) for _ in range(2)]
    assert grade_answers(*sides).candidate == 1
    assert sides[1].session.fed == 2 * 500 + 8 * len("0?yes")


def test_changed_answers_are_shown_with_the_lost_first(tokenizer):
    rows = [chat(tokenizer, f"q{n}", text) for n, text in enumerate(["never", "yes", "yes", "hm"])]
    sides = [Answerer(Scripted(tokenizer, reply), tokenizer, rows) for reply in ("yes", "never")]
    metric = grade_answers(*sides)
    assert (metric.reference, metric.candidate, metric.lost, metric.gained) == (0.5, 0.25, 2, 1)
    assert [each.row for each in metric.changed] == [2, 3, 1]
    shown = [("lost, row 2", "q1?"), ("  expected", "yes"), ("  reference", "yes")]
    assert metric.table_rows()[3:7] == [*shown, ("  candidate", "never")]


def generated(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4", "qwen3.5", "gpt2", "bloom"])
def test_a_session_goes_back_and_decodes_as_transformers_does(tmp_path, family):
    save_tiny(tmp_path, family, torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    streamed = StreamedModel(open_model(tmp_path))
    session, fed = CheckpointSession(streamed), []
    table = streamed.model.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, given: fed.append(given[0].shape[1]))
    texts = [[*range(10, 40), *end] for end in ([5, 6, 7], [8, 9], [5, 6, 3, 4], [5, 9])]
    for number, lasting in sharing_order(len(texts), texts.__getitem__):
        text, before = texts[number], len(fed)
        slabs = logits_from(session, text, len(text) - 2, lasting)
        assert 2 <= sum(fed[before:]) <= (len(text) if before == 0 else 4)
        wanted = model(torch.tensor([text])).logits[0, -2:].detach()
        np.testing.assert_allclose(np.concatenate(list(slabs)), wanted, atol=2e-4)
        ours = [token for _, token in zip(range(6), greedy(session, text), strict=False)]
        assert ours == generated(model, text, 6)


def test_a_small_reference_reads_its_weights_once_while_it_decodes(tmp_path, monkeypatch):
    reference = Reference(open_model(save_tiny(tmp_path)))
    list(reference.outputs([Row([5, 6], [1, 1])]))
    tokens = greedy(reference.session(), [5, 6])
    next(tokens)
    monkeypatch.setattr(reference.streamed.stored, "read", lambda *_: pytest.fail("read again"))
    assert 0 <= next(tokens) < VOCAB


def test_compare_gives_the_shares_that_generate_gives(tmp_path, capsys):
    folders = [tmp_path / name for name in ("model", "rough")]
    save_tokenizer(save_tiny(folders[0], "qwen2", torch.float32))
    model, rough = (transformers.AutoModelForCausalLM.from_pretrained(folders[0]) for _ in "ab")
    rough.lm_head.weight.data += 0.012 * torch.randn_like(rough.lm_head.weight)
    rough.save_pretrained(folders[1])
    save_tokenizer(folders[1])
    records, kept = [], []
    for number in range(12):
        prompt = [*range(10, 30), 40 + number]
        answer = generated(model, prompt, 4)
        answer = answer[: answer.index(END) + 1] if END in answer else answer
        kept.append(generated(rough, prompt, len(answer)) == answer)
        spans = [[len(prompt), len(prompt + answer)]]
        records.append({"input_ids": prompt + answer, "answer_spans": spans})
    cut_short = {"input_ids": [5, 6, 7], "answer_spans": [[2, 9]]}
    rows = tmp_path / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, [*records, cut_short])))

    assert main(["compare", *map(str, folders), "--data", str(rows), "--max-drop", "3"]) == 3
    printed = capsys.readouterr()
    metric = json.loads(printed.out)["task_metric"]
    assert 0 < np.mean(kept) < 1
    assert (metric["rows"], metric["reference"], metric["candidate"]) == (12, 1, np.mean(kept))
    assert metric["changed"][0]["row"] == kept.index(False) + 1
    assert "leaves out 1 of 13 answers" in printed.err

    free_text = {"input_ids": [*range(10, 40)], "answer_spans": [[20, 30]]}
    rows.write_text(json.dumps(free_text))
    assert compare_checkpoints(*folders, rows).task_metric.reference == 0
    with pytest.raises(ToolError, match="--max-drop could not fail"):
        compare_checkpoints(*folders, rows, max_drop=3)

    rows.write_text(json.dumps(cut_short))
    assert compare_checkpoints(*folders, rows).task_metric is None
    with pytest.raises(ToolError, match="no answer ends within its row"):
        compare_checkpoints(*folders, rows, max_drop=3)
