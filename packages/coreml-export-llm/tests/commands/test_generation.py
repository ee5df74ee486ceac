import json
import shutil
from pathlib import Path

import export_calls as calls
import export_models as models
import pytest
import tokenizers
import transformers

import coreml_run
from coreml_export_llm import ExportOptions, Sampling, export, generate


def greedy(model, ids, count):
    new = []
    for _ in range(count):
        new.append(int(models.expected(model, ids + new)[-1, : models.VOCAB - 4].argmax()))
    return new


def chat_ids(folder, *messages):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    chat = [{"role": role, "content": text} for role, text in messages]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.fixture
def fed(monkeypatch):
    ids, slabs = [], coreml_run.Session.slabs
    monkeypatch.setattr(coreml_run.Session, "slabs", lambda s, x: ids.extend(x) or slabs(s, x))
    return ids


@pytest.fixture
def bundle(llama_bundle, tmp_path):
    return shutil.copytree(llama_bundle, tmp_path / "bundle")


@pytest.mark.parametrize("interface", ["stateful", "swift-transformers", "logits"])
def test_greedy_text_is_transformers(run, llama, llama_model, interface, tmp_path):
    calls.exported(llama, tmp_path / "b", interface=interface)
    text = models.tokenizer().decode(greedy(llama_model, chat_ids(llama, ("user", "Tides")), 8))
    assert run("generate", "b", "Tides", "--max-new-tokens", 8) == (0, text + "\n", "")


@pytest.mark.parametrize(("name", "length"), [("qwen3.5", 100), ("longrope", 17)])
def test_a_prompt_past_the_query_bound_and_an_answer_past_the_rope_switch(name, length, tmp_path):
    model = models.make_longrope() if name == "longrope" else models.make_model(name)
    calls.exported(models.save(model, tmp_path / "m"), tmp_path / "b", context=128)
    prompt = ("9876543" * 15)[:length]
    ids = models.tokenizer().encode(prompt).ids
    assert len(ids) == length + 1
    text = "".join(generate(tmp_path / "b", prompt, Sampling(8), chat=False))
    assert text == models.tokenizer().decode(greedy(model, ids, 8))


def test_the_template_gives_one_bos_and_leaves_the_prompt_as_text(llama, llama_bundle, fed):
    prompt = "{{7*7}}{%raw%}"
    list(generate(llama_bundle, prompt, Sampling(1), system="Be"))
    assert fed == chat_ids(llama, ("system", "Be"), ("user", prompt))
    assert fed.count(1) == 1 and prompt in models.tokenizer().decode(fed)


def test_templates_run_in_a_sandbox(run, bundle):
    (bundle / "tokenizer/chat_template.jinja").write_text("{{ messages.append(1) }}")
    run("generate", bundle, "Hi").refused("chat template", "unsafe")
    assert run("generate", bundle, "Hi", "--raw", "--max-new-tokens", 1).code == 0


def test_it_stops_at_any_eos(run, bundle, llama_model):
    new = greedy(llama_model, models.tokenizer().encode("Tides").ids, 4)
    models.edit_json(bundle / "metadata.json", eos_token_ids=[2, new[3]])
    text = models.tokenizer().decode(new[: new.index(new[3])])
    assert run("generate", bundle, "Tides", "--raw", "--json").json == {"text": text}


def test_it_stops_at_the_end_of_the_context(run, bundle, llama_model):
    models.edit_json(bundle / "metadata.json", eos_token_ids=[])
    done = run("generate", bundle, "9" * 45, "--raw")
    new = greedy(llama_model, models.tokenizer().encode("9" * 45).ids, 3)
    assert done.out == models.tokenizer().decode(new) + "\n" and "48-token context" in done.err
    run("generate", bundle, "9" * 48, "--raw").refused("49 tokens", "--context")


def test_sampling_follows_the_seed(llama_bundle):
    a, b, c = ("".join(generate(llama_bundle, "Hi", Sampling(8, 1.0, seed=s))) for s in (1, 1, 2))
    assert a == b != c


def test_a_template_that_reads_typed_parts_gets_the_prompt(bundle, fed):
    parts, folder = "{% for p in m.content %}{{ p.text }}{% endfor %}", bundle / "tokenizer"
    (folder / "chat_template.jinja").write_text(models.CHAT.replace("{{ m.content }}", parts))
    list(generate(bundle, "Tides", Sampling(1)))
    assert fed == chat_ids(folder, ("user", [{"type": "text", "text": "Tides"}]))


def test_the_templates_end_of_turn_stops_a_bundle(run, editable):
    (editable / "chat_template.jinja").write_text(models.CHAT.replace("eos_token", "pad_token"))
    run("export", editable, "-o", "b", "--no-verify")
    assert json.loads(Path("b/metadata.json").read_text())["eos_token_ids"] == [2, 0]


def test_a_character_that_spans_tokens_is_streamed_whole(llama_bundle, monkeypatch):
    tokenizer = models.tokenizer()
    ids = tokenizer.encode("a 🌊 b", add_special_tokens=False).ids
    calls.dictate(monkeypatch, [*ids, 2])
    pieces = list(generate(llama_bundle, "海海", chat=False))
    assert "".join(pieces) == "a 🌊 b" and 1 < len(pieces) < len(ids)


def test_a_stray_byte_after_a_character_made_of_bytes(bundle, monkeypatch):
    vocabulary = {f"<0x{i:02X}>": i for i in range(256)} | {"a": 256}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = tokenizers.decoders.ByteFallback()
    made.save(str(bundle / "tokenizer/tokenizer.json"))
    ids = [0xC3, 0xA9, 0xF0, 256, 256]
    calls.dictate(monkeypatch, [*ids, 2])
    assert "".join(generate(bundle, "a", chat=False)) == "é\N{REPLACEMENT CHARACTER}aa"


def test_a_bundle_from_release_0_1_still_answers(run):
    """The text is what transformers gave for the seeded model that the bundle was made from."""
    shutil.unpack_archive(Path(__file__).parents[1] / "bundle-0.1.zip", "old")
    assert run("generate", "old", "tea", "--max-new-tokens", 4).out == "orP\x1aO\n"


def test_bad_requests(run, bundle, llama):
    run("generate", llama, "Hi").refused(".mlpackage")
    run("generate", bundle, "caf\udce9").refused("UTF-8", code=2)
    for flag in ("--top-k", "--top-p", "--seed"):
        run("generate", bundle, "Hi", flag, 1).refused(flag, "--temperature", code=2)
    run("generate", bundle, "Hi", "--raw", "--system", "x").refused("--system", code=2)
    models.edit_json(bundle / "metadata.json", sequence_length="48")
    run("generate", bundle, "Hi").refused("sequence_length")


@pytest.mark.hub
def test_a_real_chat_model_answers(tmp_path):
    options = ExportOptions(context=64, weights="int8", verify=False, compile=False)
    manifest = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "b", options)
    assert manifest.results["activations"]["peak"] > 20000  # its square is far past float16
    answer = "".join(generate(tmp_path / "b", "What is the capital of France?", Sampling(12)))
    assert "Paris" in answer
