"""`coreml-run compare` on chats, for each interface. transformers wrote the expected answers."""

import json

import export_calls as calls
import export_models as models
import pytest

import coreml_run


def answered(model, prompt):
    ids = list(prompt)
    while len(ids) < len(prompt) + 3 and ids[-1] != 2:
        ids.append(int(models.expected(model, ids)[-1].argmax()))
    return ids


def write_chats(path, model):
    """Three answers that the model gives, and one that it does not."""
    prompts = [[1, *range(20, 40), 50 + number] for number in range(4)]
    rows = [answered(model, prompt) for prompt in prompts]
    rows[1][-1] = 60 if rows[1][-1] != 60 else 61
    records = ({"input_ids": ids, "answer_spans": [[22, len(ids)]]} for ids in rows)
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("interface", ["swift-transformers", "logits"])
def test_a_bundle_answers_as_its_checkpoint_does(llama, llama_model, interface, tmp_path):
    calls.exported(llama, tmp_path / "b", interface=interface)
    rows = write_chats(tmp_path / "rows.jsonl", llama_model)
    found = coreml_run.compare_with_checkpoint(llama, tmp_path / "b", data=rows, max_drop=0)
    metric = found.task_metric
    assert (metric.rows, metric.reference, metric.candidate, found.passed) == (4, 0.75, 0.75, True)


@pytest.mark.parametrize("two_bundles", [False, True])
def test_a_shared_prompt_is_run_once_for_all_figures(llama, tmp_path, monkeypatch, two_bundles):
    calls.exported(llama, tmp_path / "b", context=128)
    prompt = [1, *range(20, 100)]
    rows = [answered(models.make_model(), [*prompt, 100 + number]) for number in range(5)]
    records = [{"input_ids": ids, "answer_spans": [[82, len(ids)]]} for ids in rows]
    unanswered = {"input_ids": [1, 20, 21], "answer_spans": [[9, 12]]}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [unanswered, *records])))
    fed, call = [], coreml_run.TokenLayout.call

    def counted(layout, ids, *others, **named):
        fed.append(len(ids))
        return call(layout, ids, *others, **named)

    monkeypatch.setattr(coreml_run.TokenLayout, "call", counted)
    monkeypatch.setattr("coreml_run.commands.comparison._trace", lambda *_: (None, 0))
    compare = coreml_run.compare if two_bundles else coreml_run.compare_with_checkpoint
    first = tmp_path / "b" if two_bundles else llama
    found = compare(first, tmp_path / "b", data=tmp_path / "rows.jsonl", max_kl=0.01)
    assert (found.task_metric.rows, found.task_metric.candidate, found.passed) == (5, 1, True)
    assert sum(fed) < 1.5 * len(prompt) * (2 if two_bundles else 1)


def test_another_model_fails_the_drop_against_a_checkpoint_or_a_bundle(
    llama, llama_model, llama_bundle, tmp_path
):
    other = models.make_model("qwen3.5")
    calls.exported(models.save(other, tmp_path / "m"), tmp_path / "b", context=48)
    rows = write_chats(tmp_path / "rows.jsonl", other)
    for found in (
        coreml_run.compare(tmp_path / "b", llama_bundle, data=rows, max_drop=3),
        coreml_run.compare_with_checkpoint(tmp_path / "m", llama_bundle, data=rows, max_drop=3),
    ):
        metric = found.task_metric
        assert (metric.reference, metric.candidate, found.passed) == (0.75, 0, False)
        assert [each.row for each in metric.changed] == [1, 3, 4]
