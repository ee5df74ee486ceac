"""The Swift package's own tests, and its answers beside Python's on tiny seeded bundles.

On a Mac it runs on Core ML and swift-transformers. Elsewhere, stand-ins pass their calls to Python.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import export_models as models
import pytest
import swift_host
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE, Unigram, WordPiece
from w8a8_encoders import checkpoint, edit, sentence_transformer

import coreml_run
from coreml_export_llm import Chat, ExportOptions, Sampling, export
from coreml_export_llm.bundle.compiling import compile_packages
from coreml_export_llm.bundle.usage import SWIFT_SETTINGS
from coreml_export_llm.source.decoding import APPLIED
from coreml_run.publishing import swift
from coreml_w8a8 import convert

HERE = Path(__file__).parent
ON_A_MAC = sys.platform == "darwin"
BACKEND = "coreml" if ON_A_MAC else "torch"
NOTES = (HERE.parent / "tests-integration/notes.txt").read_text()
TURNS = [NOTES[:330], "And the tide? 🌊", "Why?"]
TEXTS = [
    "The tide came in at six, and Ada left.",
    "  Café\tcafe\u0301 NAÏVE soft\u00adware ﬁve ½ no.42 ",
    "tide🌊wall 🌊 a 東京 is—far; [UNK] <unk> x",
    "",
    NOTES[:400],
]
# An unknown token must not take the place of the words after it.
UNKNOWN = [
    "👨\u200d👩\u200d👧 at the wall",
    "a [UNK] at the wall",
    "é þ, ïß ``at'' the wall",
    "#\ufe0f\u20e3 \u0915\u093f at the wall",
]


def run_swift(*arguments):
    done = subprocess.run(["swift", *arguments], cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def build_log():
    return run_swift("build", "--build-tests")


@pytest.fixture
def drive(build_log, tmp_path, monkeypatch):
    """Its `lengths` are those of the last job's calls to the model, off a Mac."""

    def run(bundle, steps, **job):
        if not list(bundle.glob("*.mlmodelc")):
            (package,) = bundle.glob("*.mlpackage")
            compile_packages(bundle) if ON_A_MAC else package.with_suffix(".mlmodelc").mkdir()
        job |= {"bundle": bundle, "steps": steps}
        command = "swift", "run", "--skip-build", "drive"
        answers, run.lengths = swift_host.drive(command, job, tmp_path)
        return answers

    monkeypatch.chdir(HERE)
    return run


def test_the_package_builds_without_warnings_and_passes_its_tests(build_log):
    own = [line for line in build_log.splitlines() if "/checkouts/" not in line]
    assert [line for line in own if ".swift:" in line and "warning:" in line] == []
    assert re.search(r"Executed \d\d+ tests, with 0 failures", run_swift("test", "--skip-build"))


def test_the_manifest_that_bundles_carry(tmp_path):
    for name, data in swift.package_files().items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    described = run_swift("package", "--package-path", tmp_path / "swift", "dump-package")
    manifest, _ = json.JSONDecoder().raw_decode(described)
    assert manifest["toolsVersion"]["_version"] == "6.0.0"  # which makes it Swift 6 mode
    assert [product["name"] for product in manifest["products"]] == ["Corefit"]


def exported(folder, model, interface="stateful", context=320, **options):
    options = ExportOptions(interface, context=context, verify=False, compile=False, **options)
    if model:
        models.save(model, folder / "model")
    export(folder / "model", folder / "bundle", options)
    return folder / "bundle"


def in_python(bundle, turns, new_tokens=12, **options):
    units = "cpu-and-gpu" if ON_A_MAC else "auto"
    chat = Chat(bundle, Sampling(new_tokens), backend=BACKEND, compute_units=units, **options)
    replies = []
    for text in turns:
        list(chat.reply(text))
        replies.append(vars(chat.last))
    return replies


def steps(turns):
    return [{"text": text} for text in turns]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = models.make_model(max_position_embeddings=320)
    return exported(tmp_path_factory.mktemp("llama"), model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"logits": "last"}),
        ("llama", {"interface": "swift-transformers"}),
        ("llama", {"interface": "logits"}),
        ("qwen3.5", {}),
    ],
)
def test_a_chat_is_pythons_on_each_interface(drive, tmp_path, family, options):
    bundle = exported(tmp_path, models.make_model(family, max_position_embeddings=320), **options)
    turns = [*TURNS, NOTES[400:550]]
    replies = drive(bundle, steps(turns), system="Be brief.", max_new_tokens=12)
    assert replies == in_python(bundle, turns, system="Be brief.")
    assert replies[0]["prompt_tokens"] > 128 and any(reply["dropped_turns"] for reply in replies)
    if options.get("interface") != "logits":
        assert replies[1]["cached_tokens"] > 128 and all(n <= 128 for n in drive.lengths)


def test_longrope_feeds_the_text_again_past_its_switch(drive, tmp_path):
    rope = models.make_longrope().config.rope_parameters | {"original_max_position_embeddings": 150}
    sizes = {"original_max_position_embeddings": 150, "max_position_embeddings": 320}
    bundle = exported(tmp_path, models.make_model("phi3", rope_scaling=rope, **sizes))
    turns = ["Hi", NOTES[:300]]
    assert drive(bundle, steps(turns), max_new_tokens=12) == in_python(bundle, turns)
    assert ON_A_MAC or 151 in drive.lengths


@pytest.mark.parametrize(
    "template", [None, "{% for m in messages %}{{ m.content }}</s>{% endfor %}a"]
)
def test_closing_bytes_stay_and_in_a_running_text_so_does_a_first_space(drive, tmp_path, template):
    folder = models.save(models.make_model(), tmp_path / "model")
    pieces = ["<unk>", "<s>", "</s>", "▁", *"abcdefgh", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = Tokenizer(BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    made.add_special_tokens(pieces[:3])
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    stages = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    made.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1)])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    edit(folder / "tokenizer_config.json", chat_template=template)
    shown = {vocabulary[piece] for piece in ("▁", "<0x58>", "<0x59>")}
    edit(
        folder / "generation_config.json",
        suppress_tokens=[index for index in range(models.VOCAB) if index not in shown],
        begin_suppress_tokens=[vocabulary["<0x58>"], vocabulary["<0x59>"]],
        bad_words_ids=[[vocabulary["▁"]] * 2],
    )
    bundle = exported(tmp_path, None, context=48)
    replies = drive(bundle, steps(["a  b", "b"]), max_new_tokens=2)
    assert replies == in_python(bundle, ["a  b", "b"], 2)
    assert replies[0]["text"] in (("X", "Y") if template else (" X", " Y"))


def test_each_decoding_setting_is_applied_as_in_python_or_refused(drive, llama, tmp_path):
    bundle = shutil.copytree(llama, tmp_path / "bundle")
    (plain,) = in_python(bundle, ["Hi"], 20)
    only_stops = {"suppress_tokens": list(range(5, models.VOCAB))}
    cases = [
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2, "max_new_tokens": 20},
        only_stops | {"bad_words_ids": [[2], [0], [1], [3, 3], [4, 4], [4, 3, 4]]},
        {"suppress_tokens": list(range(3, 100)), "begin_suppress_tokens": list(range(100, 370))},
        only_stops | {"no_repeat_ngram_size": 3, "min_new_tokens": 5},
        only_stops | {"no_repeat_ngram_size": 3, "min_length": plain["prompt_tokens"] + 4},
        {"stop_strings": [next(c for c in plain["text"][3:] if c.isascii())]},
        {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 1.0},
    ]
    seen = set()
    for settings in cases:
        settings = {"max_length": plain["prompt_tokens"] + 15} | settings
        edit(bundle / "metadata.json", generation=settings)
        assert drive(bundle, steps(["Hi"])) == in_python(bundle, ["Hi"], None), settings
        seen |= settings.keys()
    assert seen == set(SWIFT_SETTINGS) < APPLIED.keys()

    edit(bundle / "metadata.json", generation={"typical_p": 0.5})
    assert "decoded with typical_p" in drive(bundle, [])[0]["error"]


def test_a_seed_repeats_a_sample(drive, llama):
    def sample(seed):
        turns = [{"text": "Hi"}, {"text": "Hi", "reset": True}]
        replies = drive(llama, turns, temperature=2.0, seed=seed, max_new_tokens=8)
        return {reply["text"] for reply in replies}

    first, second = sample(1), sample(2)
    assert len(first) == len(second) == 1 and first != second


def test_leaving_a_stream_stops_the_model(drive, llama, tmp_path):
    bundle = shutil.copytree(llama, tmp_path / "bundle")
    edit(bundle / "metadata.json", generation={"min_new_tokens": 280})
    left, refused = drive(bundle, [{"text": "Hi", "leave": True}, {"results": []}])
    assert left["stop"] is None and "made 0" in refused["error"]
    assert len(drive.lengths) < 100


def test_tools_and_the_thinking_switch_reach_the_template(drive, tmp_path):
    folder = models.save(models.make_model(max_position_embeddings=320), tmp_path / "model")
    template = (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ m.role }}:{{ m.content[0].text }}</s>{% endfor %}assistant:"
        "{% if enable_thinking is true %}<think>{% else %}<think></think>{% endif %}\n"
    )
    (folder / "chat_template.jinja").write_text(template)
    bundle = exported(tmp_path, None)
    schema = {"type": "object", "properties": {"z/é": {"type": "number", "maximum": 2.0}}}
    tools = [{"name": "tide", "description": "When?", "parameters": schema}]
    (reply,) = drive(bundle, steps(["Hi"]), tools=tools, thinking=True, max_new_tokens=12)
    assert [reply] == in_python(bundle, ["Hi"], tools=tools, think=True)
    job = {"tools": tools, "max_new_tokens": 12}
    assert drive(bundle, steps(["Hi"]), variable="enable_thinking", **job) == [reply]
    assert drive(bundle, steps(["Hi"]), variable="another", **job) != [reply]
    assert reply["thought"] and not reply["text"]


def test_a_templates_whitespace_is_jinjas(drive, llama, tmp_path):
    template = """  {# it's a comment #}
{{- bos_token }}

{#- and another -#}
  {% for m in messages %}  {% if m.role %}
\t{{ '}} %} {{' }} {{ {'a': {'b': m.role} } }}:{
    {{- m.content -}}
  }
    {%+ endif +%}
  {% endfor -%}
  {{ "no" if false }}{{ messages[0].absent }}{{ true | string }} é\r
"""
    bundle = shutil.copytree(llama, tmp_path / "bundle")
    (bundle / "tokenizer/chat_template.jinja").write_text(template)
    assert drive(bundle, steps(["Hi"]), max_new_tokens=12) == in_python(bundle, ["Hi"])


def test_what_a_bundle_cannot_do_is_named(drive, llama, tmp_path):
    def error(**job):
        return drive(bundle, steps([job.pop("text", "Hi")]), **job)[0]["error"]

    bundle = shutil.copytree(llama, tmp_path / "bundle")
    assert "takes no tools" in error(tools=[{"name": "tide"}])
    assert "no thinking switch" in error(thinking=False)
    assert "the context is full" in error(text=NOTES)
    assert "is chat, not embed" in error(task="embed")
    (bundle / "tokenizer/chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert "leaves out a system message" in error(system="Be brief.")
    edit(bundle / "metadata.json", bundle_name="other")
    assert "other.mlmodelc is missing" in error()
    edit(bundle / "metadata.json", swift_lacks="its Nmt normalizer")
    assert "lacks its Nmt normalizer" in error()
    edit(bundle / "metadata.json", interface="anemll")
    assert "use ANEMLL's Swift library" in error()
    for name, task in (("palette-bundle", None), ("encoder", "embed")):
        stored = HERE.parent / "tests-integration/stored/release-0.2" / name
        bundle = shutil.copytree(stored, tmp_path / name)
        assert "make it again from its model" in error(task=task)


def tokenizer_of(kind):
    """One of the three usual kinds. Of their trainers, only BPE's gives the same result twice."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    letters = sorted(set(NOTES + 'éï"') - {" ", "\n"})
    stems = sorted({word[:4] for word in NOTES[:900].split() if word.isalpha() and len(word) > 1})
    framing = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    if kind == "wordpiece":
        pieces = [*specials, *letters, *(f"##{letter}" for letter in letters), *stems]
        made = Tokenizer(WordPiece({piece: index for index, piece in enumerate(pieces)}))
        made.normalizer = normalizers.BertNormalizer()
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind in ("unigram", "albert"):
        pieces = [*specials, "▁", *letters, *(f"▁{stem}" for stem in stems)]
        made = Tokenizer(Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
        made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        if kind == "albert":
            swaps = ("``", '"'), ("''", '"'), (Regex("\u200d"), " ")
            stages = [normalizers.Replace(*swap) for swap in swaps]
            stages += [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
            made.normalizer = normalizers.Sequence(stages)
            made.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            )
    else:
        made, alphabet = Tokenizer(BPE()), pre_tokenizers.ByteLevel.alphabet()
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        settings = {"vocab_size": 400, "special_tokens": specials, "initial_alphabet": alphabet}
        made.train_from_iterator([NOTES], trainers.BpeTrainer(show_progress=False, **settings))
        framing = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2), add_prefix_space=False)
    made.add_special_tokens(specials)
    made.post_processor = framing
    return made


def converted(folder, kind="wordpiece", prepare=None, **options):
    sizes = {"vocab_size": 400, "max_position_embeddings": 40}
    checkpoint(folder / "model", "roberta" if kind == "bytes" else "bert", **sizes, **options)
    tokenizer_of(kind).save(str(folder / "model/tokenizer.json"))
    edit(folder / "model/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    if prepare:
        prepare(folder / "model")
    convert(folder / "model", folder / "bundle", seq_len=[16, 32], verify=False)
    return folder / "bundle"


def assert_as_predicted(drive, bundle, texts, prompt=None):
    task = coreml_run.read_bundle(bundle).metadata["task"]
    asked = [{"text": t} if isinstance(t, str) else {"text": t[0], "pair": t[1]} for t in texts]
    answers = drive(bundle, [step | {"prompt": prompt} for step in asked], task=task)
    predicted = coreml_run.predict(bundle, texts=texts, prompt=prompt or (), backend=BACKEND)
    for text, answer, found in zip(texts, answers, predicted, strict=True):
        assert swift_host.differences(answer, found.outputs) == [], text
    return answers


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_embedder(drive, tmp_path, side):
    def prepare(folder):
        sentence_transformer(folder, {})
        prompts = {"my_query": "Find: ", "document": "Text: "}
        edit(
            folder / "config_sentence_transformers.json",
            prompts=prompts,
            default_prompt_name="document",
            similarity_fn_name="cosine" if side == "left" else "euclidean",
        )
        edit(folder / "sentence_bert_config.json", do_lower_case=side == "left")
        edit(folder / "tokenizer_config.json", truncation_side=side)

    bundle = converted(tmp_path, "bytes", prepare)
    for prompt in (None, "my_query", "none"):
        answers = assert_as_predicted(drive, bundle, [*TEXTS, TEXTS[:2]], prompt)
    assert [answers[0]["cut"], answers[4]["cut"]] == [False, True]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"problem_type": "multi_label_classification"},
        {"problem_type": "regression"},
        {"id2label": {0: "score"}},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
)
def test_a_classifier(drive, tmp_path, options):
    pairs = [TEXTS[:2], (TEXTS[4], TEXTS[0]), (TEXTS[0], TEXTS[4]), (TEXTS[4], TEXTS[4])]
    texts = [*TEXTS, *pairs, "[CLS] The tide [SEP]"]
    assert_as_predicted(drive, converted(tmp_path, task="classify", **options), texts)


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "unigram", "albert"])
def test_a_tagger(drive, tmp_path, kind):
    labels = dict(enumerate(["B-PER", "I-PER", "O", "S-LOC", "E-PER", "I"]))
    bundle = converted(tmp_path, kind, task="classify-tokens", id2label=labels)
    # After NFKC, Python's offsets end between a letter and its accent, and Swift's do not.
    texts = [text.replace("e\u0301", "é") for text in TEXTS] if kind == "unigram" else TEXTS
    answers = assert_as_predicted(drive, bundle, [*texts, *UNKNOWN])
    assert len(answers[4]["entities"]) > 10


@pytest.mark.parametrize("kind", ["wordpiece", "bytes"])
def test_an_answerer(drive, tmp_path, kind):
    pairs = [("When?", text) for text in TEXTS if text] + [(TEXTS[4], NOTES[400:700])]
    answers = assert_as_predicted(drive, converted(tmp_path, kind, task="answer"), pairs)
    assert answers[-1]["cut"] and all(answer["answer"] for answer in answers)
