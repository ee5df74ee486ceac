"""lm-eval on local tasks, against its own Hugging Face model."""

import contextlib
import json
from functools import partial

import export_calls as calls
import export_models as models
import numpy as np
import pytest

from manifest_common import UsageError
from torchao_ckpt.cli import main as quantizer

lm_eval = pytest.importorskip("lm_eval", reason="needs the lm-eval extra")

LENGTH = 48
DOCUMENTS = [
    {"text": f"Tides at {n}: high", "options": ["yes", "no", "by the sea"], "label": n % 3}
    for n in range(3)
] + [{"text": "9876543 " * 20, "options": ["1", "2", "34"], "label": 0}]  # past the context
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "label",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "free": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    (folder / "tasks").mkdir()
    data = folder / "documents.jsonl"
    data.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, fields in TASKS.items():
        task = {"task": name, "doc_to_text": "text"} | common | fields
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(task))
    calls.exported(models.save(models.make_model(), folder / "model"), folder / "b", context=LENGTH)
    return folder


def responses(world, model, arguments, **options):
    from lm_eval.tasks import TaskManager

    import coreml_run.commands.harness  # noqa: F401

    found = lm_eval.simple_evaluate(
        model,
        {"max_length": LENGTH} | arguments,
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=str(world / "tasks"), include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
        **options,
    )
    return {name: [s["filtered_resps"] for s in found["samples"][name]] for name in TASKS}


def assert_alike(ours, theirs, tolerance):
    assert ours["free"] == theirs["free"] and any(text for (text,) in theirs["free"])
    for name in ("choice", "rolling"):
        for own, wanted in zip(ours[name], theirs[name], strict=True):
            assert np.array(own) == pytest.approx(np.array(wanted), rel=tolerance)


@pytest.mark.parametrize("chat", [False, True])
def test_a_checkpoint_and_its_bundle_respond_as_the_hf_model_does(world, chat):
    plain, options = {"pretrained": str(world / "model")}, {"apply_chat_template": chat}
    theirs = responses(world, "hf", plain | {"dtype": "float32"}, **options)
    assert_alike(responses(world, "checkpoint", plain, **options), theirs, 1e-5)
    bundle = {"pretrained": str(world / "b")}
    assert_alike(responses(world, "coreml", bundle, **options), theirs, 5e-3)


def test_a_quantized_checkpoint_responds_as_torchao_does(world):
    with contextlib.chdir(world):
        assert quantizer(["quantize", "model", "-o", "int8", "--max-total-kl", "none"]) == 0
    quantized = {"pretrained": str(world / "int8")}
    theirs = responses(world, "hf", quantized | {"dtype": "float32"})
    assert_alike(responses(world, "checkpoint", quantized), theirs, 5e-3)


def test_what_it_cannot_do_is_refused(world):
    model = {"pretrained": str(world / "model")}
    with pytest.raises(UsageError, match="takes no peft"):
        responses(world, "checkpoint", model | {"peft": "adapter"})
    with pytest.raises(UsageError, match="greedily"):
        responses(world, "checkpoint", model, gen_kwargs={"do_sample": True, "temperature": 1})


def test_the_command_line_is_the_harness_own(world, capsys, monkeypatch):
    from lm_eval import tasks

    from coreml_run.cli import main

    # Listing its thousands of tasks takes longer than all these tests.
    monkeypatch.setattr(tasks, "TaskManager", partial(tasks.TaskManager, include_defaults=False))
    given = ["--model", "coreml", "--model_args", f"pretrained={world / 'b'}", "--limit", "2"]
    assert main(["lm-eval", *given, "--tasks", str(world / "tasks" / "rolling.yaml")]) == 0
    assert "bits_per_byte" in capsys.readouterr().out
    assert main(["lm-eval", *given, "--tasks", "absent"]) == 1
    assert "error: lm-eval: " in capsys.readouterr().err
