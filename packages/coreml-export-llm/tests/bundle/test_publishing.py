"""A bundle as others get it: its size, its card and its Swift."""

import json
import zipfile
from pathlib import Path

import export_models as models
import pytest
from huggingface_hub import ModelCard
from swift_examples import compiled_examples

from coreml_run.mlpackage.saving import WeightFile
from coreml_run.publishing import swift
from manifest_common import verify

QUICK = ("--context", 48, "--no-verify")


def card(run, folder, *flags):
    assert run("export", folder, "-o", "b", "--force", *QUICK, *flags).code == 0
    return Path("b/README.md").read_text()


@pytest.mark.parametrize(
    "flags",
    [
        ("--weights", "int4"),
        ("--interface", "logits", "--weights", "int8"),
        ("--interface", "swift-transformers"),
        ("--interface", "anemll", "--context", 64, "--chunks", 2),
    ],
)
def test_max_bytes_counts_every_file_before_a_weight_is_written(run, editable, flags, monkeypatch):
    (editable / "LICENSE").write_text("terms " * 9000)
    models.edit_json(editable / "generation_config.json", suppress_tokens=list(range(3000)))
    command = ("export", editable, *QUICK, *flags)
    size = run(*command, "--dry-run").json["bundle_bytes"]
    with monkeypatch.context() as patch:
        patch.delattr(WeightFile, "write")
        for ending in (("--dry-run",), ("-o", "b")):
            run(*command, "--max-bytes", size - 1, *ending).refused("--max-bytes", f"{size:,}")
    assert [path.name for path in Path().iterdir()] == [editable.name]
    (check,) = run(*command, "--max-bytes", size, "-o", "b").json["checks"]
    written = sum(file.stat().st_size for file in Path("b").rglob("*") if file.is_file())
    assert size - 16_000 < written == check["value"] <= size


def test_a_size_that_is_none(run, llama):
    for size in ("big", "0", "-5MB"):
        run("export", llama, "--dry-run", "--max-bytes", size).refused("not a size", code=2)


def test_the_folder_can_be_uploaded_as_it_is(run, editable, tmp_path):
    (editable / "README.md").write_text("---\nlicense: gemma\nbase_model: org/its-own-base\n---\n")
    (editable / "NOTICE").write_text("notice")
    models.edit_config(editable, _name_or_path=f"{tmp_path}/runs/7")
    models.edit_json(editable / "tokenizer_config.json", tokenizer_file="C:\\Users\\me\\t.json")
    text = (editable / "tokenizer.json").read_text()
    (editable / "tokenizer.json").write_text(text, "utf-16")
    for _ in range(2):  # a licence file does not stop --force
        assert run("export", editable, "-o", "b", *QUICK, "--weights", "int8", "--force").code == 0
    card = ModelCard.load("b/README.md")
    assert (card.data.license, card.data.base_model) == ("gemma", None)
    assert "export tiny --context 48 --weights int8 --no-verify -o bundle\n" in card.text
    assert Path("b/NOTICE").read_text() == "notice" and verify("b")
    assert Path("b/tokenizer/tokenizer.json").read_text() == text
    everything = b"".join(file.read_bytes() for file in Path("b").rglob("*") if file.is_file())
    assert tmp_path.name.encode() not in everything and b"Users" not in everything


@pytest.mark.parametrize("interface", ["stateful", "swift-transformers", "logits"])
def test_the_swift_package_is_in_the_folder_and_its_zip(run, editable, interface):
    settings = {"do_sample": True, "min_p": 0.1, "typical_p": 0.5}
    (editable / "generation_config.json").write_text(json.dumps(settings))
    text = card(run, editable, "--interface", interface, "--zip")
    assert "until you remove them: typical_p\n" in text and compiled_examples(text) == 1
    with zipfile.ZipFile("b.zip") as archive:
        for name, data in swift.package_files().items():
            assert Path("b", name).read_bytes() == archive.read(name) == data


def test_the_swift_finds_no_other_template_than_the_one_that_chat_uses(run, editable):
    for template, kept in ((models.CHAT, True), ("the processor's", False)):
        (editable / "chat_template.json").write_text(json.dumps({"chat_template": template}))
        card(run, editable)
        assert Path("b/tokenizer/chat_template.json").exists() == kept
