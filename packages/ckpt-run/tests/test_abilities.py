"""What a template and a card say that a model is for."""

import pytest
from ckpt_models import TEMPLATE, save_tiny, save_tokenizer

import ckpt_prune
from ckpt_run.abilities import read_abilities
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import open_checkpoint
from manifest_common.model.source import ModelSource


def abilities(folder, template=TEMPLATE, card=None):
    save_tokenizer(folder, template)
    if card:
        (folder / "README.md").write_text(card)
    return read_abilities(ModelTokenizer(ModelSource(folder)))


def test_tools_count_only_if_the_template_lists_them(tmp_path):
    assert abilities(tmp_path, "{# tools #}" + TEMPLATE).tools is None
    assert abilities(tmp_path, "{{ tools | tojson }}" + TEMPLATE).tools


@pytest.mark.parametrize(
    ("condition", "switch"),
    [
        ("enable_thinking is false", True),
        ("thinking", True),
        ("messages[0].thinking", False),
    ],
)
def test_a_thinking_switch_changes_the_prompt(tmp_path, condition, switch):
    assert (
        abilities(tmp_path, TEMPLATE + "{% if " + condition + " %}x{% endif %}").thinking == switch
    )


@pytest.mark.parametrize(
    ("card", "languages"),
    [
        ("---\nlanguage: [en, ko, deu_Latn]\nlanguage_bcp47: [zh-cn]\n---\n", ("de", "zh", "ko")),
        ("**Supported Languages:** \nEnglish, German, and French. Russian is not.", ("de", "fr")),
        ("---\nlanguage: en\n---\nSupported languages: German", ()),
    ],
)
def test_the_languages_of_a_card(tmp_path, card, languages):
    assert abilities(tmp_path, card=card).languages == languages


def test_a_card_survives_in_the_lineage(tmp_path):
    original = save_tiny(tmp_path / "original")
    abilities(original, card="---\nlanguage: ru\n---\n")
    ckpt_prune.prune(original, tmp_path / "cut", ckpt_prune.Selection(layers=1))
    (original / "README.md").unlink()
    cut = open_checkpoint(tmp_path / "cut")
    assert read_abilities(ModelTokenizer(cut.source), cut.describe("model")).languages == ("ru",)
