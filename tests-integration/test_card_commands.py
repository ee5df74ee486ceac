"""The commands in a bundle's card, run as they stand, make that bundle again."""

import contextlib
import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import export_models as models
import peft
import pytest
from huggingface_hub import ModelCard

from coreml_export_llm.bundle import compiling
from manifest_common import verify

CALIBRATED = "--calib a.jsonl --samples 2 --max-total-kl none"
PIPELINES = {
    "checkpoints": f"""
        calib-data build notes.txt --tokenizer tiny --pack --seq-len 16 --samples 4 -o a.jsonl
        ckpt-prune prune tiny --drop-layers 0,2 -o a
        torchao-ckpt quantize a --type int4-weight-only --exclude *.v_proj {CALIBRATED} -o b
        coreml-export-llm export b --context 32 --max-bytes 1MB --no-verify -o last
    """,
    "adapter": """
        ckpt-run merge lora --base tiny -o merged
        calib-data build notes.txt --tokenizer merged --samples all -o a.jsonl
        ckpt-prune vocab merged --keep a.jsonl --max-total-kl none -o b
        coreml-export-llm export b --context 32 --logits last --name mine --no-verify -o last
    """,
    "packages": """
        coreml-export-llm export tiny --interface logits --context 16 --no-verify -o a
        coreml-w8a8 quantize a --recipe weights-only --no-verify -o last
    """,
}


def run_in(folder, script):
    with contextlib.chdir(folder):
        for line in script.strip().splitlines():
            tool, *words = shlex.split(line.replace("$SOURCE", "notes.txt"))
            main = importlib.import_module(f"{tool.replace('-', '_')}.cli").main
            assert main(words) == 0, line
        return Path(words[-1]).absolute()


@pytest.mark.parametrize("name", PIPELINES)
def test_the_commands_of_a_card_make_the_same_bundle(name, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "can_compile", lambda opset: False)  # its bytes may vary
    model = models.make_model(num_hidden_layers=3)
    source = models.save(model, tmp_path / "first/tiny")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(source.parent / "lora")
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (source / "USE_POLICY.md").write_text("policy")
    (source.parent / "notes.txt").write_text("".join(f"The tide came in {n}.\n" for n in range(40)))
    shutil.copytree(source.parent, tmp_path / "second")

    bundle = run_in(source.parent, PIPELINES[name])
    card = ModelCard.load(bundle / "README.md")
    script = re.findall(r"(?s)```sh\n(.*?)```", card.text)[-1]
    again = run_in(tmp_path / "second", script)
    assert verify(again).manifest.output.sha256 == verify(bundle).manifest.output.sha256

    size = sum(file.stat().st_size for file in bundle.glob("*.mlpackage/**/*") if file.is_file())
    weights = json.loads((bundle / "metadata.json").read_text())["weights"]
    assert f"({size:,} bytes)" in card.text and f"- Weights: {weights}" in card.text
    assert card.data.license == "apache-2.0" and (bundle / "USE_POLICY.md").read_text() == "policy"
    assert tmp_path.name not in card.content


PRIVATE = ("layoffs", "4711", "@acme.example", "customer", "secret-rows", "someone")


@pytest.mark.parametrize(
    "steps",
    [
        "coreml-export-llm export tiny --context 32 --data secret-rows.jsonl --zip -o last",
        """
        ckpt-prune prune tiny --drop 1 --calib secret-rows.jsonl --samples 2 --no-verify -o a
        coreml-export-llm export a --interface logits --context 32 --no-verify -o b
        coreml-w8a8 quantize b --recipe weights-only --data secret-rows.jsonl {lifted} -o last
        """.format(lifted="--max-kl 9 --max-total-kl none"),
    ],
    ids=["export", "chain"],
)
def test_nothing_of_the_data_is_published(steps, tmp_path):
    models.save(models.make_model(num_hidden_layers=3), tmp_path / "tiny")
    (tmp_path / "someone").mkdir()
    cells = "".join(f"Is desk {n} listed?,customer{n % 3}@acme.example\n" for n in range(12))
    (tmp_path / "someone/layoffs.csv").write_text("text,customer\n" + cells)
    build = "calib-data build someone/layoffs.csv --tokenizer tiny --stratify customer --seq-len 24"
    run_in(tmp_path, f"{build} --template '/no_think 4711: {{text}}' --seed 3 -o secret-rows.jsonl")
    bundle = run_in(tmp_path, steps)

    published = [*tmp_path.glob("last*.manifest.json"), *bundle.rglob("*")]
    text = b"".join(path.read_bytes() for path in published if path.is_file())
    assert [word for word in PRIVATE if word.encode() in text] == []
    assert (
        'calib-data build "$SOURCE" --tokenizer tiny --stratify "$STRATIFY" --template "$TEMPLATE" '
        "--seq-len 24 --seed 3 -o rows.jsonl"
    ) in (bundle / "README.md").read_text()
    rows = next(item for _, item in verify(bundle).manifest.lineage() if item.role == "evaluation")
    assert rows.sha256 == verify(tmp_path / "secret-rows.jsonl").manifest.output.sha256
    assert (rows.manifest.results["seed"], rows.manifest.results["rows"]) == (3, 12)
