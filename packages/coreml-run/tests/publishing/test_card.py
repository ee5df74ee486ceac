import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from common_samples import write_weights
from huggingface_hub import ModelCard

from ckpt_run.model.bundles import is_licence
from ckpt_run.model.shards import copy_files
from ckpt_run.step import Draft
from coreml_run.publishing.card import renew_card, write_card
from coreml_run.publishing.commands import commands
from manifest_common import Output, open_checkpoint
from manifest_common.artifacts.inputs import describe
from manifest_common.manifest import Artifact, Input, Manifest, Tool
from manifest_common.model.layout import is_checkpoint_folder

EXPORT = "coreml-export-llm"


def model(folder, front=None, files=()):
    write_weights(folder / "model.safetensors", folder.name)
    (folder / "config.json").write_text("{}")
    if front is not None:
        (folder / "README.md").write_text(f"---\n{front}\n---\n# A model\n")
    for name in files:
        (folder / name).write_text(f"the text of {name}")
    return folder


def step(tool, output, command, results=None, **sources):
    opened = {role: open_checkpoint(path) for role, path in sources.items()}
    with Output(output, "checkpoint", folder=is_checkpoint_folder) as out:
        source = next(iter(opened.values())).source
        copy_files(source, source.side_files(), out.staging)
        write_weights(out.staging / "model.safetensors", output.name)
        inputs = [checkpoint.describe(role) for role, checkpoint in opened.items()]
        out.publish(tool, inputs=inputs, command=command, results=results or {})
    return output


def card(source, inputs=None, results=None, **given):
    folder, opened = source.with_name("b"), open_checkpoint(source)
    (folder / "m.mlpackage").mkdir(parents=True)
    (folder / "m.mlpackage/weight.bin").write_bytes(bytes(2048))
    command = [EXPORT, "export", 0, "--interface", "logits", "-o", "bundle"]
    made = Draft(inputs or [opened.describe()], command, results or {})
    given = {"title": "m", "pipeline": "text-generation", "usage": "## Use\n\nCall it.", **given}
    write_card(folder, made, source=opened.source, **given)
    return ModelCard.load(folder / "README.md")


def test_the_licence_outlives_the_original_and_no_folder_is_named(tmp_path):
    legal = ("LICENSE.txt", "Notice", "USE_POLICY.md")
    original = model(tmp_path / "llama", "license: llama3.2\nlanguage: [en, no, English]", legal)
    command = ["ckpt-prune", "prune", 0, "--layers", "4", "--no-repair", "-o", "pruned"]
    cut = step("ckpt-prune", tmp_path / "cut", command, model=original)
    shutil.rmtree(original)
    made = card(cut, results={"total": {"skipped": f"{original} is gone"}}, model_id="org/llama")
    assert made.data.to_dict() == {
        "license": "llama3.2",
        "base_model": "org/llama",
        "base_model_relation": "quantized",
        "language": ["en", "no"],
        "library_name": "coreml",
        "pipeline_tag": "text-generation",
        "tags": ["coreml", "corefit"],
    }
    assert all((tmp_path / "b" / name).read_text() == f"the text of {name}" for name in legal)
    assert "2,048 bytes" in made.text and tmp_path.name not in made.content
    assert made.text.endswith(
        "ckpt-prune prune llama --layers 4 --no-repair -o pruned\n"
        "coreml-export-llm export pruned --interface logits -o bundle\n```\n"
    )


@pytest.mark.parametrize("sizes", [(9000, 5000, 1200), (9000, 9000)])
def test_a_cut_vocabulary_is_stated_and_claims_no_language(tmp_path, sizes):
    source = model(tmp_path / "m", "license: mit\nlanguage: [en, zh]")
    for before, after in pairwise(sizes):
        results = {"tokens_before": before, "tokens_after": after}
        source = step("ckpt-prune", tmp_path / f"cut{after}", (), results, model=source)
    made, is_cut = card(source), sizes[-1] < sizes[0]
    assert made.data.language == (None if is_cut else ["en", "zh"])
    assert ("- Vocabulary: cut from 9,000 to 1,200 tokens" in made.text) == is_cut
    assert ("Vocabulary" in made.text) == is_cut


def test_rows_from_a_bundles_tokenizer_name_that_bundle(tmp_path):
    convert = ["coreml-w8a8", "convert", 0, "-o", "encoder"]
    half = step("coreml-w8a8", tmp_path / "half", convert, model=model(tmp_path / "m"))
    with Output(tmp_path / "calib.jsonl", "calibration-rows") as out:
        out.staging.write_text("{}")
        build = ["calib-data", "build", "--tokenizer", 0, "-o", "rows.jsonl"]
        out.publish("calib-data", inputs=[Input("tokenizer", half / "tokenizer")], command=build)
    inputs = [describe("model", half), describe("calibration", tmp_path / "calib.jsonl")]
    assert commands(Draft(inputs, ["coreml-w8a8", "quantize", 0, "--calib", 1], {})) == [
        "coreml-w8a8 convert m -o encoder",
        "calib-data build --tokenizer encoder -o rows.jsonl",
        "coreml-w8a8 quantize encoder --calib rows.jsonl",
    ]


def test_a_step_that_recorded_no_command_is_named_in_a_comment(tmp_path):
    cut = step("ckpt-prune", tmp_path / "cut", (), model=model(tmp_path / "m"))
    comment, line = commands(Draft([describe("model", cut)], [EXPORT, "export", 0], {}))
    assert comment.startswith("# cut was made by ckpt-prune 0.") and line == f"{EXPORT} export cut"


def test_a_merge_names_its_base_and_both_licences(tmp_path):
    base = model(tmp_path / f"models--org--base/snapshots/{'a' * 40}", "license: mit")
    adapter = model(tmp_path / "tuned", "license: cc-by-nc-4.0")
    made = card(
        step("ckpt-run", tmp_path / "m", ["ckpt-run", "merge", 1], base=base, adapter=adapter)
    )
    assert (made.data.base_model, made.data.base_model_relation) == ("org/base", "finetune")
    assert made.data.license == ["mit", "cc-by-nc-4.0"] and "ckpt-run merge tuned" in made.text


@pytest.mark.parametrize(
    ("front", "wanted"),
    [
        (None, ("unknown", None, None)),
        ("license:\ntags: [a", ("unknown", None, None)),
        ("license: [a", ("unknown", None, None)),
        ("tags: [a\nlicense:\n- MIT", ("mit", None, None)),
        ("license: My Own Terms", ("other", "my-own-terms", None)),
        (
            "license: other\nlicense_name: lfm1.0\nlicense_link: LICENSE",
            ("other", "lfm1.0", "LICENSE"),
        ),
        ("license: other\nlicense_link: /home/me/LICENSE", ("other", None, None)),
        ("license: other\nlicense_link: https://me:key@example.org/l", ("other", None, None)),
    ],
)
def test_what_a_card_says_becomes_what_the_hub_takes(tmp_path, front, wanted):
    made = card(model(tmp_path / "m", front, ["LICENSE"]))
    assert (made.data.license, made.data.license_name, made.data.license_link) == wanted
    assert ("Licence: unknown" in made.text) == (wanted[0] == "unknown")
    assert made.data.base_model is None and "me/" not in made.text and "key" not in made.text


def test_a_card_saved_on_windows_and_a_lineage_that_did_not_record_it(tmp_path):
    source = model(tmp_path / "m")
    (source / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\ncaf\xe9")
    assert card(source, [Input("model", source)]).data.license == "mit"


def test_names_stay_text(tmp_path):
    name = "-a'\n```\n<b>$(x) [l](u)\\"
    made = card(model(tmp_path / name), title="_x_ a_b")
    assert "# \\_x\\_ a_b\n" in made.text and "\\<b\\>" in made.text
    line = made.text.splitlines()[-2].replace(EXPORT, "printf '%s\\0'")
    words = subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=True).stdout
    assert words.split("\0")[:2] == ["export", f"./{name}"]


def test_a_later_step_renews_the_figures_and_keeps_the_owners_words(tmp_path):
    card(model(tmp_path / "m", "license: mit"))
    readme = tmp_path / "b/README.md"
    readme.write_text(readme.read_text() + "\n## Mine\n\n```sh\nls\n```\n")
    (tmp_path / "b/m.mlpackage/weight.bin").write_bytes(bytes(1024))
    command = ["coreml-w8a8", "quantize", 0, "--recipe", "minmax", "-o", "w8a8"]
    total = {"total": {"kl": 0.25}}
    renew_card(readme.parent, Draft([describe("model", readme.parent)], command, total))
    made = ModelCard.load(readme)
    assert made.data.license == "mit" and "1,024 bytes" in made.text and "KL 0.25" in made.text
    assert made.text.endswith(
        "coreml-w8a8 quantize b --recipe minmax -o w8a8\n```\n\n## Mine\n\n```sh\nls\n```\n"
    )


def test_one_build_gives_both_the_rows_and_the_held_out_ones():
    build = ("calib-data", "build", 0, "--template", None, "-o", "rows", "--holdout-output", "held")

    def part(name):
        source, written = Input("source", sha256="ab"), Artifact(Path(name), 1, name)
        made = Manifest(Tool("calib-data", "1"), "rows", written, (source,), command=build)
        return Input(name, sha256=name, manifest=replace(made, results={"part": name}))

    command = [EXPORT, "export", "--data", 0, "--calib", 1]
    assert commands(Draft([part("holdout"), part("calibration")], command, {})) == [
        'calib-data build "$SOURCE" --template "$TEMPLATE" -o rows --holdout-output held',
        f"{EXPORT} export --data held --calib rows",
    ]


def test_data_files_and_private_values_are_variables():
    inputs = [Input("source", Path("/home/me/a.csv")), Input("source", sha256="ab")]
    command = ["calib-data", "build", 0, 1, "--text-column", None, "--seed", "$(x)"]
    assert commands(Draft(inputs, command, {})) == [
        """calib-data build "$SOURCE" "$SOURCE_2" --text-column "$TEXT_COLUMN" --seed '$(x)'"""
    ]


@pytest.mark.parametrize(
    "name",
    [
        *("LICENSE", "LICENSE.txt", "licence.md", "LICENSE-MIT", "LICENSE-APACHE-2.0.txt"),
        *("LICENSE.CC-BY-NC-4.0", "MODEL_LICENSE", "LICENSE.adapter", "use_policy.txt.adapter"),
        *("NOTICE", "COPYING", "USE_POLICY.md", "ThirdPartyNotices.txt", "GEMMA_TERMS_OF_USE.md"),
        *("Community License for Model 2.pdf", "Qwen LICENSE AGREEMENT", "LICENSE-Llama3.1"),
    ],
)
def test_a_licence_is_published(name):
    assert is_licence(name)


@pytest.mark.parametrize(
    "name",
    [
        *("LICENSE_KEY.txt", "LICENSE.key", "LICENSE.json", "LICENSE-4711.txt", "LICENSE.txt.bak"),
        *("NOTICES_train.csv", "NOTICE_TO_STAFF.md", "ACME_LICENSE_SERVER", "eviction notice.pdf"),
        *("license_head.safetensors", "notice.py", "a/LICENSE", "license-plates", "model.txt"),
    ],
)
def test_a_look_alike_is_not(name):
    assert not is_licence(name)
