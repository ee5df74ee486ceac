"""A bundle as others get it: its size, its card and its Swift."""

import json
import re
from pathlib import Path

import export_models as models
import pytest
from huggingface_hub import ModelCard

from coreml_run.mlpackage.saving import WeightFile
from manifest_common import verify

QUICK = ("--context", 48, "--no-verify")


def code(run, folder, *flags):
    assert run("export", folder, "-o", "b", "--force", *QUICK, *flags).code == 0
    (block,) = re.findall(r"(?ms)^```swift\n(.*?)^```", Path("b/README.md").read_text())
    return block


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


def test_max_bytes_counts_the_tokens_that_the_swift_spells_out(run, tmp_path):
    folder = models.save(models.make_model(vocab_size=700), tmp_path / "m")
    added = {str(380 + n): {"content": f"<|extra_{n}|>", "special": True} for n in range(300)}
    models.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    size = run("export", folder, *QUICK, "--dry-run").json["bundle_bytes"]
    assert "<|extra_299|>" in code(run, folder, "--max-bytes", size)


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
def test_the_swift_has_the_template_every_stop_and_the_settings(run, editable, interface):
    settings = {"eos_token_id": [7, 9], "do_sample": True, "temperature": 0.6, "min_p": 0.1}
    (editable / "generation_config.json").write_text(json.dumps(settings))
    block = code(run, editable, "--interface", interface)
    assert "Set<Int> = [7, 9, 2]" in block and "applyChatTemplate" in block and "/ 0.6" in block
    assert "$" not in block and "leaves out: min_p" in Path("b/README.md").read_text()


def test_the_swift_spells_out_what_the_library_would_not_read(run, editable):
    odd = '<"\\(x)$stops\n```>'
    (editable / "tokenizer_config.json").unlink()
    (editable / "special_tokens_map.json").write_text(json.dumps({"pad_token": odd}))
    block = code(run, editable)
    written = r'"<\"\\(x)$stops\u{A}```>"'
    assert f'settings["pad_token"] = {written}' in block
    assert f'["id": 380, "content": {written}, "special": true' in block
    assert "history: [Int] = [1]" in block and "applyChatTemplate" not in block


def test_the_swift_finds_no_other_template_than_the_one_that_chat_uses(run, editable):
    for template, kept in ((models.CHAT, True), ("the processor's", False)):
        (editable / "chat_template.json").write_text(json.dumps({"chat_template": template}))
        code(run, editable)
        assert Path("b/tokenizer/chat_template.json").exists() == kept


def test_the_swift_starts_again_where_a_cache_cannot_go_back(run, llama, tmp_path):
    recurrent = code(run, models.save(models.make_model("qwen3.5"), tmp_path / "q"))
    longrope = code(run, models.save(models.make_longrope(), tmp_path / "l"))
    assert recurrent.count("makeState") == 2 and "(tokens.count > 20)" in longrope
    assert code(run, llama).count("makeState") == 1
