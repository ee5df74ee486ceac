"""The written text that leads a model's own rows."""

import json
import re
import tomllib
from importlib.resources import files

import pytest
from ckpt_models import save_tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ckpt_run import sample_rows
from ckpt_run.abilities import LANGUAGES
from ckpt_run.sampling.own_rows import plan_rows
from manifest_common import open_checkpoint

TEMPLATE = """\
{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}:
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<|call|>{{ call.function | tojson }}{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def save_model(folder, template=TEMPLATE, positions=1024):
    save_tiny(folder, vocab_size=260, max_position_embeddings=positions)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>", "<|tools|>", "<|call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)


def leads(folder, decode, **options):
    return [decode(lead.ids) for lead in plan_rows(open_checkpoint(folder), **options).leads]


def count(texts, pattern):
    return sum(bool(re.search(pattern, text)) for text in texts)


def test_the_rows_cover_what_the_model_is_for(tmp_path):
    decode = save_model(tmp_path)
    (tmp_path / "README.md").write_text("---\nlanguage: [en, ko, ru]\n---\n")
    texts = leads(tmp_path, decode)
    assert count(texts, r"<\|call\|>\{") == 12 and count(texts, r"<\|turn\|>tool:") == 12
    assert count(texts, r"assistant:<think>\w.*</think>[^<]") == 6
    assert count(texts, "assistant:$") == 6  # the model is left to think
    assert count(texts, "[가-힣]") == count(texts, "[а-я]") == 4  # noqa: RUF001
    assert not count(texts, "[ぁ-ん]")
    assert len(set(texts)) == len(texts) == 72


def test_calls_and_thoughts_that_a_template_leaves_to_the_text_are_written_there(tmp_path):
    template = TEMPLATE.replace("m.reasoning_content", "false").replace("m.tool_calls", "false")
    texts = leads(tmp_path, save_model(tmp_path, template + "{# <tool_call></tool_call> #}"))
    assert count(texts, r'<tool_call>\n\{"name"') == 12
    assert count(texts, r"assistant:<think>\n\w") == 6


def test_a_plain_model_gets_none_of_that(tmp_path):
    plain = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}<|turn|>"
    texts = leads(tmp_path, save_model(tmp_path, plain))
    assert count(texts, r"<\|turn\|>") == 36 and not count(texts, r"<\|call|<think>|[가-힣]")


@pytest.mark.parametrize("options", [{"seq_len": 90}, {"context": 90}])
def test_a_short_row_still_reaches_its_call(tmp_path, options):
    decode = save_model(tmp_path, TEMPLATE.replace("m.reasoning_content", "false"))
    own = plan_rows(open_checkpoint(tmp_path), **options)
    assert own.sizes.longest == 90
    assert count([decode(lead.ids) for lead in own.leads], r"<\|call\|>\{") == 12


def test_chats_that_the_template_rejects_give_way_to_others(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    texts = leads(tmp_path, save_model(tmp_path, strict + TEMPLATE))
    assert len(texts) == 72 and count(texts, r"<\|call\|>") == 10 and not count(texts, "system:")


def test_the_rows_begin_with_their_leads_and_have_the_planned_size(tmp_path):
    save_model(tmp_path, positions=200)
    checkpoint = open_checkpoint(tmp_path)
    own, rows = plan_rows(checkpoint, 3), [row.input_ids for row in sample_rows(checkpoint, 3)]
    assert list(map(len, rows)) == [160, 200, 160] and own.sizes.tokens == 520
    assert all(ids[: len(lead.ids)] == lead.ids for ids, lead in zip(rows, own.leads, strict=True))


def written(package):
    found = [file for file in files(package).iterdir() if file.name.endswith(".toml")]
    return [tomllib.loads(file.read_text("utf-8")) for file in found]


def strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def test_no_calibration_text_judges_a_model():
    def runs(package):
        texts = (text for text in strings(written(package)) if '"parameters"' not in text)
        return {text[at : at + 40] for text in texts for at in range(len(text) - 39)}

    assert not runs("ckpt_run.sampling") & runs("ckpt_run.measuring")
    chats = [chat for file in written("ckpt_run.sampling") for chat in file.get("chats", [])]
    names = {json.loads(tool)["name"] for chat in chats for tool in chat["tools"]}
    judging = json.dumps(written("ckpt_run.measuring")).replace("\\", "")
    assert len(names) > 20 and not [name for name in names if f'"{name}"' in judging]


def test_every_language_has_its_text():
    (languages,) = (f["languages"] for f in written("ckpt_run.sampling") if "languages" in f)
    assert languages.keys() == LANGUAGES.keys()
