"""A bundle holds what a client reads, and nothing else of the folder that it came from."""

import json
import zipfile
from pathlib import Path

import export_models as models
import pytest
import transformers

from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.model.source import ModelSource

QUICK = ("--context", 64, "--no-verify")
SECRET = "hf_madeUpMadeUp"
TEXT = "A <image> cat </s> SAY é"
CHAT = [{"role": "user", "content": TEXT}]


def plant_secrets(folder):
    eos = {"__type": "AddedToken", "content": "</s>", "note": SECRET}
    template = {"name": "default", "template": "{{ cue_token }}" + models.CHAT, "by": SECRET}
    models.edit_json(
        folder / "tokenizer_config.json",
        **dict.fromkeys(("use_auth_token", "token", "system_prompt", "legacy", SECRET), SECRET),
        model_specific_special_tokens={"use_auth_token": SECRET},
        eos_token=eos,
        chat_template=[template],
    )
    (folder / "special_tokens_map.json").write_text(json.dumps({"hub_token": f"{SECRET}2"}))
    models.edit_config(folder, base_model=f"../{SECRET}", training={"runs": [{"data": SECRET}]})
    watermark = {"watermarking_config": {"hashing_key": SECRET}, "comment": SECRET}
    (folder / "generation_config.json").write_text(json.dumps(watermark))
    rules = json.loads((folder / "tokenizer.json").read_text())
    rules["model"]["trained_on"] = rules["added_tokens"][0]["note"] = SECRET
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    for name in ("LICENSE_KEY.txt", "NOTICES_train.csv", "tokenizer.model", "vocab.txt"):
        (folder / name).write_text(SECRET)


def holders(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(("interface", "place"), [("stateful", "b/tokenizer"), ("anemll", "b")])
def test_no_secret_gets_in_and_the_ids_and_the_chat_stay(run, editable, interface, place):
    settings = {"image_token": "<image>", "cue_token": "SAY"}
    template = "{{ cue_token }}" + models.CHAT
    models.edit_json(editable / "tokenizer_config.json", chat_template=template, **settings)
    clean = transformers.AutoTokenizer.from_pretrained(editable)
    plant_secrets(editable)
    (editable / "LICENSE-MIT").write_text("terms")
    done = run("export", editable, "-o", "b", *QUICK, "--interface", interface, "--zip")
    assert done.code == 0 and "LICENSE_KEY.txt is left out" in done.err
    zipfile.ZipFile("b.zip").extractall("unzipped")
    assert holders("b") == holders("unzipped") == []
    assert Path("unzipped/LICENSE-MIT").read_text() == "terms"
    assert "KEY" not in Path("b/README.md").read_text()

    theirs = transformers.AutoTokenizer.from_pretrained(place)
    ours = ModelTokenizer(ModelSource(Path(place)))
    assert theirs(TEXT).input_ids == ours.backend.encode(TEXT).ids == clean(TEXT).input_ids
    chat = clean.apply_chat_template(CHAT, tokenize=False)
    assert theirs.apply_chat_template(CHAT, tokenize=False) == chat
    assert load_template(ours).text(CHAT) == chat and chat.startswith("SAY")
    run("generate", "b", "Hi").refused("watermarking_config")


def test_a_secret_that_transformers_made_a_token_is_refused(run, editable):
    models.edit_json(editable / "tokenizer_config.json", use_auth_token=SECRET)
    transformers.AutoTokenizer.from_pretrained(editable).save_pretrained(editable)
    assert "tokenizer.json" in holders(editable)
    done = run("export", editable, "-o", "b", *QUICK)
    done.refused("use_auth_token")
    assert SECRET not in done.err and not Path("b").exists()
