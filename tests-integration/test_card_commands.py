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

CALIBRATED = "--calib a.jsonl --max-total-kl none"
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
            tool, *words = shlex.split(line)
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
