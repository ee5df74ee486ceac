import io
import json
import os
import pty
import shutil
import signal
import sys
from pathlib import Path

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import transformers

import coreml_run
from coreml_export_llm import Chat, ContextFull, Sampling, generate
from coreml_export_llm.commands.choosing import Chooser

QUESTIONS = ("Tides", "海é?", "And the sun")
# As reasoning models do, it opens an answer with words that it drops once the answer is past.
REWRITING = models.CHAT.replace("%}[assistant]", "%}[assistant]<think>")
CASES = {
    "stateful": ("llama", {}),
    "swift-transformers": ("llama", {"interface": "swift-transformers"}),
    "logits": ("llama", {"interface": "logits"}),
    "last": ("llama", {"logits": "last"}),
    "anemll": ("llama", {"interface": "anemll"}),
    "windows": ("gemma3", {}),
    "recurrent": ("qwen3.5", {}),
    "longrope": ("longrope", {}),
}


@pytest.fixture(scope="module")
def roomy(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "b"
    calls.exported(llama, folder, context=128)
    return folder


@pytest.fixture
def bundle(roomy, tmp_path):
    return shutil.copytree(roomy, tmp_path / "bundle")


@pytest.fixture
def seen(monkeypatch):
    """The tokens and the scores at each choice."""
    choices, pick = [], Chooser.pick

    def spy(self, ids, scores):
        choices.append((list(ids), scores))
        return pick(self, ids, scores)

    monkeypatch.setattr(Chooser, "pick", spy)
    return choices


def pipe(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


def say(chat, text):
    return "".join(chat.reply(text))


def encode(text):
    return models.tokenizer().encode(text, add_special_tokens=False).ids


def their_answer(model, tokenizer, messages, count):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    ids = inputs["input_ids"]
    for _ in range(count):
        best = models.expected(model, ids)[-1, : models.VOCAB - 4].topk(2)
        assert best.values[0] - best.values[1] > 0.005, "a tie, which float16 may break either way"
        ids = [*ids, int(best.indices[0])]
        if ids[-1] == 2:
            break
    return tokenizer.decode(ids[len(inputs["input_ids"]) :], skip_special_tokens=True)


@pytest.mark.parametrize("case", CASES)
def test_answers_are_those_of_transformers_and_of_an_empty_cache(case, tmp_path, seen, monkeypatch):
    family, options = CASES[case]
    model = models.make_longrope() if family == "longrope" else models.make_model(family)
    source = models.save(model, tmp_path / "m")
    (source / "chat_template.jinja").write_text(REWRITING)
    if family == "longrope":  # passed in the second turn
        models.edit_config(source, original_max_position_embeddings=50)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
    calls.exported(source, tmp_path / "b", **{"context": 128, **options})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    chat, messages = Chat(tmp_path / "b", Sampling(4)), []
    fed, slabs = [], coreml_run.Session.slabs
    monkeypatch.setattr(coreml_run.Session, "slabs", lambda s, x: fed.extend(x) or slabs(s, x))
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        fed.clear()
        answer = say(chat, question)
        assert answer == their_answer(model, tokenizer, messages, 4)
        messages.append({"role": "assistant", "content": answer})
    assert chat.messages == messages
    assert max(models.kl(models.expected(model, i)[-1, :380], s[:380]) for i, s in seen) < 2e-3

    last, second = chat.last, tokenizer.apply_chat_template(messages[:3])["input_ids"]
    if case != "logits":  # which has no cache
        assert len(second) <= last.cached_tokens == last.prompt_tokens - len(fed) + 3
    empty = Chat(tmp_path / "b", Sampling(4))
    empty.messages = messages[:-2]
    assert say(empty, QUESTIONS[-1]) == answer and empty.last.cached_tokens == 0
    chat.reset()  # and back below LongRoPE's switch
    assert say(chat, QUESTIONS[0]) == messages[1]["content"]
    np.testing.assert_allclose(seen[-1][1][:380], seen[3][1][:380], atol=0.05)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_an_interrupted_prefill_leaves_no_trace(family, tmp_path, monkeypatch):
    calls.exported(
        models.save(models.make_model(family), tmp_path / "m"), tmp_path / "b", context=128
    )
    calm, hurried = (Chat(tmp_path / "b", Sampling(4)) for _ in range(2))
    assert say(calm, "Tides") == say(hurried, "Tides")

    def spoil(session, ids):
        list(slabs(session, [7] * len(ids)))
        session._ids[-len(ids) :] = ids
        raise KeyboardInterrupt

    slabs = coreml_run.Session.slabs
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(coreml_run.Session, "slabs", spoil)
        say(hurried, "Why?")
    assert say(hurried, "Why?") == say(calm, "Why?") and hurried.messages == calm.messages


def test_piped_turns(run, roomy, monkeypatch):
    flags = ("--max-new-tokens", 3, "--system", "Be", "--temperature", 1, "--seed", 4)
    first = run("generate", roomy, "Tides", *flags).out
    pipe(monkeypatch, b"\xef\xbb\xbfTides\r\n\r\nWhy?\r\n/reset\r\nTides\r\n/exit\r\nUnread")
    one, two, three = map(json.loads, run("chat", roomy, *flags, "--json").out.splitlines())
    assert one["text"] + "\n" == first and three["text"] == one["text"]
    assert (one["stop"], one["cached_tokens"], one["new_tokens"]) == ("length", 0, 3)
    assert two["cached_tokens"] >= one["prompt_tokens"] == three["prompt_tokens"]
    pipe(monkeypatch, b"Tides\nWhy?")
    assert run("chat", roomy, *flags).out == f"{first}{two['text']}\n"


def test_a_full_context_is_said_to_be(run, llama_bundle, monkeypatch):
    calls.dictate(monkeypatch, encode("9") * 99)
    pipe(monkeypatch, b"Hi\nMore\n" + b"9" * 48)
    done = run("chat", llama_bundle)
    said, dropped, _, refused = done.err.splitlines()
    assert done.code == 1 and set(done.out) == {"9", "\n"}
    assert "context is full, at 48" in said and refused.startswith("error: the context is full")
    assert dropped.startswith("Dropped the oldest turn")
    chat = Chat(llama_bundle)
    for text in ("9" * 48, "9" * 10**7):
        with pytest.raises(ContextFull):
            chat.reply(text)
    assert chat.messages == []


def test_it_stops_at_an_end_of_turn_that_the_metadata_lacks(bundle, monkeypatch):
    template = bundle / "tokenizer/chat_template.jinja"
    template.write_text(models.CHAT.replace("eos_token", "pad_token"))
    calls.dictate(monkeypatch, [*encode("yes"), 0, *encode("no")])
    chat = Chat(bundle)
    assert (say(chat, "Hi"), chat.last.stop) == ("yes", "end")

    template.write_text(models.CHAT.replace("{{ eos_token }}", "<|end|>\n"))
    calls.dictate(monkeypatch, encode("a <|e b<|end|>\n[user]no"))
    chat = Chat(bundle)
    assert (say(chat, "Hi"), chat.last.stop) == ("a <|e b", "end")


def test_an_answer_that_is_left_early_keeps_its_whole_characters(roomy, monkeypatch):
    calls.dictate(monkeypatch, [*encode("🌊🌊"), 2])
    chat = Chat(roomy)
    assert next(chat.reply("Hi")) == "🌊"
    assert say(chat, "More") == "🌊"
    assert [message["content"] for message in chat.messages] == ["Hi", "🌊", "More", "🌊"]


def test_without_a_template_it_is_one_running_text(run, bundle, monkeypatch):
    models.edit_json(bundle / "tokenizer/tokenizer_config.json", chat_template=None)
    chat = Chat(bundle, Sampling(4))
    first = say(chat, "Tides")
    assert say(chat, "rise") == "".join(generate(bundle, f"Tides{first}\nrise", Sampling(4)))
    assert chat.last.cached_tokens > 0
    pipe(monkeypatch, b"")
    assert "No chat template" in run("chat", bundle).err
    run("chat", bundle, "--system", "x").refused("--system", code=2)


def test_at_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_ends(run, llama_bundle, monkeypatch):
    def tokens():
        yield from encode("ab")
        signal.raise_signal(signal.SIGINT)

    keyboard, screen = pty.openpty()
    os.write(keyboard, b"Hi\n" + b"9" * 60 + b"\n/reset\nHi\n\x04")
    first, second = tokens(), iter([*encode("ok"), 2])
    monkeypatch.setattr(Chooser, "pick", lambda *_: next(first, None) or next(second))
    with os.fdopen(screen) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        done = run("chat", llama_bundle)
    os.close(keyboard)
    assert (done.code, done.out) == (0, "ab\nok\n") and "context is full" in done.err


def test_a_bundle_from_release_0_1(run, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "bundle-0.1.zip", "old")
    pipe(monkeypatch, b"tea\n")
    assert run("chat", "old", "--max-new-tokens", 4).out == "orP\x1aO\n"


def test_bad_requests(run, roomy, bundle, llama, monkeypatch):
    deaf = models.CHAT.replace("in messages", "in messages if m.role != 'system'")
    (bundle / "tokenizer/chat_template.jinja").write_text(deaf)
    run("chat", bundle, "--system", "Be brief.").refused("leaves out", "system")
    run("chat", "-").refused("stdin", code=2)
    run("chat", llama).refused(".mlpackage")
    run("chat", roomy, "--seed", 1).refused("--temperature", code=2)
    for data in (b"caf\xe9\n", "Hi\n".encode("utf-16")):
        pipe(monkeypatch, data)
        run("chat", roomy).refused("UTF-8", code=2)


@pytest.mark.parametrize("filler", [b"a", b" ", b"\0"])
def test_an_endless_line_is_refused_unread(run, llama_bundle, monkeypatch, filler):
    pipe(monkeypatch, filler * 2**22)
    run("chat", llama_bundle).refused("context is full", "over 49,152 characters")
    assert sys.stdin.buffer.tell() < 2**17


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_vast_file_in_a_bundle_is_refused_unread(run, bundle, name):
    with (bundle / "tokenizer" / name).open("wb") as file:
        file.truncate(2**36)  # sparse, and more than memory holds
    run("generate", bundle, "Hi").refused(name, "limit")
