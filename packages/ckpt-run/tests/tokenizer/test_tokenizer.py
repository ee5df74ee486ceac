"""The reference is transformers' own tokenizer, loaded from the same folder."""

import datetime
import json
import string
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.implementations import BertWordPieceTokenizer
from transformers import AutoTokenizer

from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.tokenizer import sandbox
from ckpt_run.tokenizer.chat import ChatTemplate, RejectedChat, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
from manifest_common import Row, ToolError
from manifest_common.model.source import ModelSource

TEXT = "High Tide <x> at é 中文 [MASK]<|endoftext|>on  <y> a<x>b"
CHAT = [{"role": "user", "content": "Hi <é>"}, {"role": "assistant", "content": "Yo"}]


def bert():
    letters = string.ascii_letters + "é中文"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"<>|", *letters]
    words += ["##" + letter for letter in letters]
    return BertWordPieceTokenizer({word: at for at, word in enumerate(words)}), "BertTokenizer"


def gpt2():
    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return made, "GPT2Tokenizer"


def generic():
    made, _ = gpt2()
    made.add_special_tokens(["<|endoftext|>", "<y>"])
    return made, "PreTrainedTokenizerFast"


def roberta():
    made, _ = gpt2()
    made.add_special_tokens(["<s>", "</s>", "<unk>", "<pad>", "<mask>"])
    made.post_processor = processors.RobertaProcessing(("</s>", 258), ("<s>", 257))
    return made, "RobertaTokenizer"


def llama():
    tokens = ["<unk>", "<s>", "</s>", "▁", *string.ascii_letters, *"é中文<>|[]"]
    made = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    made.add_special_tokens(tokens[:3])
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return made, "LlamaTokenizer"


def older_llama():
    made, name = llama()
    made.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    made.normalizer = normalizers.Sequence(steps)
    return made, name


def save(folder, kind, files=None, **config):
    made, name = kind()
    made.save(str(folder / "tokenizer.json"))
    files = {"tokenizer_config.json": {"tokenizer_class": name, **config}, **(files or {})}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return ModelTokenizer(ModelSource(folder))


def listed(index, content, **flags):
    return {"added_tokens_decoder": {str(index): {"content": content, **flags}}}


@pytest.mark.parametrize(
    ("kind", "config", "files"),
    [
        (bert, {"do_lower_case": False}, {}),
        (bert, {"strip_accents": False, "tokenize_chinese_chars": False}, {}),
        (bert, {}, {"added_tokens.json": {"Tide": 118}}),
        (bert, {"split_special_tokens": True}, {}),
        (gpt2, {"add_prefix_space": True}, {}),
        (gpt2, {"add_bos_token": True}, {}),
        (roberta, {"add_prefix_space": True}, {}),
        (llama, {"add_prefix_space": False}, {}),
        (llama, {"legacy": True, "pad_token": "<|endoftext|>"}, {}),
        (older_llama, {"add_prefix_space": False}, {}),
        (generic, {"add_prefix_space": True, "do_lower_case": True}, {}),
        (generic, listed(258, "<x>", special=True), {}),
        (generic, listed(300, "<x>", single_word=True), {}),
        (generic, listed(257, "<y>", special=True, lstrip=True, rstrip=True), {}),
        (generic, listed(257, "<y>", special=True), {"added_tokens.json": {"<x>": 258}}),
        (generic, {}, {"added_tokens.json": {"<x>": 259, "Tide": 258}}),
        (generic, {"pad_token": "<x>", "bos_token": "Tide"}, {}),
        (generic, {"additional_special_tokens": ["<x>", "Tide"]}, {}),
        (generic, {"extra_special_tokens": {"image_token": "Tide"}, "tool_token": "<x>"}, {}),
        (generic, {}, {"special_tokens_map.json": {"additional_special_tokens": ["<x>"]}}),
        (generic, {"pad_token": "Tide"}, {"special_tokens_map.json": {"pad_token": "<x>"}}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, kind, config, files):
    ours = save(tmp_path, kind, files, **config)
    assert ours.backend.encode(TEXT).ids == AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert ours.fingerprint == tokenizer_fingerprint(tmp_path)


def test_a_step_that_transformers_would_drop_stays(tmp_path):
    def lowercasing():
        made, name = gpt2()
        made.normalizer = normalizers.Lowercase()
        return made, name

    assert save(tmp_path, lowercasing).backend.encode("A").tokens == ["a"]


@pytest.mark.parametrize(
    "config",
    [
        {"model_input_names": 5},
        {"do_lower_case": "no"},
        {"eos_token": ["a"]},
        {"chat_template": ["text"]},
        {"chat_template": 5},
        {"tokenizer_class": "AlbertTokenizer", "keep_accents": False},
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(tmp_path, config):
    with pytest.raises(ToolError, match=list(config)[-1]):
        load_template(save(tmp_path, generic, **config))


def test_missing_and_malformed_files(tmp_path):
    with pytest.raises(NoTokenizer):
        ModelTokenizer(ModelSource(tmp_path))
    with pytest.raises(ToolError, match=r"tokenizer_config\.json .* malformed"):
        save(tmp_path, generic, added_tokens_decoder={"one": 5})


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", [bert, roberta])
def test_rows_are_cut_as_transformers_cuts_text(tmp_path, kind, side):
    ours = save(tmp_path, kind, truncation_side=side)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    long, short = string.ascii_lowercase, "xyz"
    for texts in ([long], [long, short], [short, long], [long, long[::-1]], [long, long[3:]]):
        whole = theirs(*texts)
        for length in (7, 12, 13, 40, 99):
            cut = theirs(*texts, truncation=True, max_length=length)
            assert ours.cut(Row(**whole), length) == Row(**cut)
            untyped = Row(whole.input_ids, whole.attention_mask)
            assert ours.cut(untyped, length).input_ids == cut.input_ids


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (None, (0,)),
        (each("{{ m.content }}\n"), (0,)),
        (each("{{ m.content }}\n<y>") + "{{ eos_token }}", (0, 257)),
        (each("{% if m.role == 'user' %}<y>{% endif %}{{ m.content }}"), (0, 257)),
        (each("<y>{{ m.content }}{{ eos_token }}"), (0,)),
        ("{{ raise_exception('no') }}", (0,)),
    ],
)
def test_the_token_that_ends_a_turn_is_a_stop_token(tmp_path, template, stops):
    ours = save(tmp_path, generic, eos_token="<|endoftext|>", chat_template=template)
    assert ours.special_ids(258).eos == stops
    assert ours.special_ids(257).eos == (0,)


def test_stop_tokens_need_no_transformers(tmp_path):
    save(tmp_path, generic, chat_template=each("{{ m.content }}<y>"))
    script = (
        "import sys; from ckpt_run.tokenizer.loading import *; from pathlib import Path; "
        "assert ModelTokenizer(ModelSource(Path())).special_ids(300).eos == (257,); "
        "assert not {'transformers', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_rendering_equals_apply_chat_template(tmp_path):
    template = """{{ eos_token }}{{ tools | tojson(indent=1) }}{{ documents }}
    {% set seen = namespace(count=0) %}
    {% for m in messages %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}{{ m.content }}{{ m.thinking }}{{ m.reasoning_content }}{% endgeneration %}
        {{ dict(role=m.role) | tojson }}{{ dict.fromkeys("ab") }}
        {% if seen.count == 2 %}{% break %}{% endif %}
    {% endfor %}
    {% if add_generation_prompt %}{{ strftime_now("%Y") }}{% endif %}
    """
    ours = load_template(save(tmp_path, generic, eos_token="<y>", chat_template=template))
    chat, tools = [CHAT[0], CHAT[1] | {"reasoning": "Hm"}], [{"name": "<é>"}]
    wanted = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat, tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert ours.text(chat, True, tools=tools, today=True) == wanted
    assert ours.text(chat, True, tools=tools) == wanted.replace(
        str(datetime.date.today().year), "2025"
    )


@pytest.mark.parametrize(
    "body",
    ["{{ m.value }}", "{{ m.content[:3] }}", "{{ m.content if m.role != 'user' }}"],
)
def test_a_template_that_loses_text_is_refused(body):
    with pytest.raises(RejectedChat, match=r"leaves out text of message 1 \(user\)"):
        ChatTemplate(each(body), {}).text(CHAT)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("{{ m.content.split('</think>')[-1] | trim }}", 'a "b"'),
        ("{{ m.content | upper | tojson }}", r'"<THINK>X</THINK> A \"B\""'),
    ],
)
def test_a_template_may_rewrite_text(body, wanted):
    chat = [{"role": "assistant", "content": '<think>x</think> a "b"'}]
    assert ChatTemplate(each(body), {}).text(chat) == wanted


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ ('a' * 10 ** 9) | length }}",
        "{{ 'a' | center(2000000) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
)
def test_a_template_is_held_to_its_limits(monkeypatch, template):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    with pytest.raises(ToolError, match=r"chat template .* over the limit"):
        ChatTemplate(template, {}).text(CHAT)
    assert ChatTemplate(each("{{ m.content }}"), {}).text(CHAT) == "Hi <é>Yo"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ namespace(__html__=1) }}",
        "{% for %}",
    ],
)
def test_an_unsafe_or_broken_template_is_refused(template):
    with pytest.raises(ToolError, match="chat template cannot be used"):
        ChatTemplate(template, {}).text(CHAT)
