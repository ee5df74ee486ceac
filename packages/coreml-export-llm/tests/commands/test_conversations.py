"""The model-written conversations that also test the Swift package, and tools at the command line.

A token is a character, and the model says what each step dictates.
"""

import io
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import tokenizers
import transformers

import coreml_run
from ckpt_run.tokenizer.marks import CallMarks, Marks, ThoughtMarks
from coreml_export_llm import Chat, ContextFull, Sampling
from coreml_export_llm.commands import generation
from coreml_export_llm.commands.tools import read_tools
from manifest_common import ToolError, UsageError

RECORDED = (Path(__file__).parents[1] / "conversations.json").read_text("utf-8")
CONVERSATIONS = {conversation["name"]: conversation for conversation in json.loads(RECORDED)}
TOOLS = next(filter(None, (conversation["tools"] for conversation in CONVERSATIONS.values())))
SPECIAL = ["<pad>", "<s>", "</s>"]
STOP = 2
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TIDE = '<tool_call>{"name": "tide", "arguments": {"port": "Málaga"}}</tool_call>'


class Cache:
    """A session that holds tokens, and computes nothing."""

    context, running_states, layout = 2000, False, SimpleNamespace(is_stateful=True)

    def __init__(self, model):
        self.tokens = []

    @property
    def position(self):
        return len(self.tokens)

    def rewind(self, position):
        del self.tokens[position:]

    def slabs(self, ids):
        self.tokens += ids
        yield np.zeros((1, models.VOCAB))


@pytest.fixture
def scripted(llama_bundle, tmp_path, monkeypatch):
    """Makes a bundle with this template, and gives the function that dictates its replies."""

    def make(template, marks=(), context=Cache.context):
        folder = shutil.copytree(llama_bundle, tmp_path / "bundle", dirs_exist_ok=True)
        tokens = dict.fromkeys([*SPECIAL, *map(chr, range(128)), *RECORDED])
        made = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
        made.decoder = tokenizers.decoders.Fuse()
        made.add_special_tokens([*SPECIAL, *marks])
        made.save(str(folder / "tokenizer/tokenizer.json"))
        (folder / "tokenizer/chat_template.jinja").write_text(template)
        models.edit_json(folder / "metadata.json", sequence_length=context)
        monkeypatch.setattr(coreml_run, "Session", Cache)
        monkeypatch.setattr(coreml_run, "load", lambda *_, **__: None)

        def dictate(*replies):
            calls.dictate(monkeypatch, [i for r in replies for i in (*made.encode(r).ids, STOP)])

        return folder, dictate

    return make


def pipe(monkeypatch, *lines):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_recorded(name, scripted, monkeypatch):
    recorded = SimpleNamespace(**CONVERSATIONS[name])
    template = PLAIN + "{{ " + json.dumps(recorded.opening) + " }}"
    bundle, dictate = scripted(template, context=recorded.context)
    thought, called = recorded.chat["thought"], recorded.chat["calls"]
    marks = Marks(thought and ThoughtMarks(**thought), called and CallMarks(**called))
    monkeypatch.setattr(generation, "read_marks", lambda *_: marks)
    monkeypatch.setattr("ckpt_run.tokenizer.chat.ChatTemplate.takes_tools", True)
    monkeypatch.setattr("ckpt_run.tokenizer.chat.ChatTemplate.closing", recorded.chat["closing"])
    thoughts = []
    chat = Chat(
        bundle,
        Sampling(recorded.max_new_tokens),
        system=recorded.system,
        tools=recorded.tools,
        on_thought=thoughts.append,
    )

    def ask(step):
        return (
            chat.reply(step["user"]) if "user" in step else chat.reply_to_results(step["results"])
        )

    for step in recorded.steps:
        thoughts.clear()
        if "reset" in step:
            chat.reset()
        elif "error" in step:
            with pytest.raises({"context_full": ContextFull, "results": UsageError}[step["error"]]):
                ask(step)
        else:
            dictate(step["says"])
            pieces, shown = ask(step), ""
            for piece in pieces:
                shown += piece
                if len(shown) == step.get("cancel_after"):
                    pieces.close()
            assert vars(chat.last) == step["reply"]
            assert (shown, "".join(thoughts)) == (chat.last.text, chat.last.thought)
    assert chat.messages == recorded.messages


def test_a_call_and_its_result_through_a_pipe(run, scripted, monkeypatch):
    marks = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    bundle, dictate = scripted(WITH_TOOLS, marks)
    Path("tools.json").write_text(json.dumps(TOOLS))
    replies = f"<think>Hm.</think>Wait.<pad>{TIDE}{TIDE}", "At six."
    lines = "Tides?", '/result {"high":  6}', "/result"

    dictate(*replies)
    pipe(monkeypatch, *lines)
    done = run("chat", bundle, "--tools", "tools.json", "--no-think", "--json")
    first, second = map(json.loads, done.out.splitlines())
    call = {"name": "tide", "arguments": {"port": "Málaga"}}
    assert (first["text"], first["thought"], second["text"]) == ("Wait.", "Hm.", "At six.")
    assert first["tool_calls"] == [{"id": "call00001", **call}, {"id": "call00002", **call}]
    messages = [
        {"role": "user", "content": "Tides?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": call}] * 2},
        {"role": "tool", "content": '{"high":  6}'},
        {"role": "tool", "content": ""},
    ]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(bundle / "tokenizer")
    prompt = theirs.apply_chat_template(
        messages, tools=TOOLS, enable_thinking=False, add_generation_prompt=True
    )
    assert second["prompt_tokens"] == len(prompt["input_ids"])

    dictate(*replies)
    pipe(monkeypatch, *lines)
    done = run("chat", bundle, "--tools", "tools.json")
    text, *shown, answer = done.out.splitlines()
    assert (text, answer, done.err) == ("Wait.", "At six.", "Thinking: Hm.\n")
    assert list(map(json.loads, shown)) == first["tool_calls"]

    dictate(*replies)
    assert run("generate", bundle, "Tides?").out == replies[0].replace("<pad>", "") + "\n"

    for last in ([], ["Hello?"]):
        dictate(*replies)
        pipe(monkeypatch, *lines[:2], *last)
        done = run("chat", bundle, "--tools", "tools.json")
        assert done.code == 2 and "'tide' still has no /result" in done.err


def test_results_can_be_given_again_after_a_cancellation(scripted):
    bundle, dictate = scripted(WITH_TOOLS)
    chat = Chat(bundle, tools=TOOLS)
    dictate(TIDE, "At six.")
    list(chat.reply("Tides?"))
    chat.reply_to_results(["6"]).close()
    with pytest.raises(UsageError, match="list of texts"):
        chat.reply_to_results("6")
    assert "".join(chat.reply_to_results(["6"])) == "At six." and chat.pending_calls == []


def test_what_a_model_cannot_do_is_named(run, scripted, llama_bundle, monkeypatch):
    Path("tools.json").write_text(json.dumps(TOOLS))
    run("chat", llama_bundle, "--tools", "tools.json").refused("takes no tools", code=2)
    run("chat", llama_bundle, "--no-think").refused("no thinking switch", code=2)
    run("generate", llama_bundle, "Hi", "--think", "--no-think").refused("not both", code=2)
    run("chat", llama_bundle, "--raw", "--tools", "tools.json").refused("--tools", code=2)
    pipe(monkeypatch, "/result 6")
    run("chat", llama_bundle).refused("no tool call", code=2)

    for template, warning in ((WITH_TOOLS, "cannot be read"), ("{{ tools }}" + PLAIN, "unknown")):
        bundle, dictate = scripted(template)
        dictate("<tool_call>tide?")
        pipe(monkeypatch, "Tides?")
        done = run("chat", bundle, "--tools", "tools.json")
        assert done.out == "<tool_call>tide?\n" and warning in done.err


def test_tools_in_each_usual_spelling(tmp_path):
    function = TOOLS[0]["function"]
    renamed = {"name": "tide", "description": function["description"]}
    for given in (
        TOOLS[0],
        [function],
        [{"type": "function", **function}],
        [{**renamed, "input_schema": function["parameters"]}],
        {"tools": [{**renamed, "inputSchema": function["parameters"]}]},
    ):
        (tmp_path / "tools.json").write_text(json.dumps(given), "utf-16")
        assert json.dumps(read_tools(tmp_path / "tools.json")) == json.dumps(TOOLS[:1])


def test_tools_come_from_a_pipe_but_not_from_a_folder_or_stdin(tmp_path):
    reading, writing = os.pipe()
    with os.fdopen(reading):
        with os.fdopen(writing, "w") as stream:
            json.dump(TOOLS, stream)
        assert read_tools(f"/dev/fd/{reading}") == TOOLS
    for given, cause in ((tmp_path, "is a folder"), ("-", "not -"), (tmp_path / "x", "is missing")):
        with pytest.raises(ToolError, match=cause):
            read_tools(given)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[{", "not valid JSON"),
        ("[]", "list of tools"),
        ('[{"name": "a"}, "b"]', "tool 2 has no name"),
        ('[{"name": "a"}, {"name": "a"}]', "2 tools named 'a'"),
        ('[{"name": "a", "parameters": ["x"]}]', "JSON schema"),
        ('[{"name": "\\ud83d"}]', "what JSON cannot"),
    ],
)
def test_a_bad_tools_file(text, cause, tmp_path):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(ToolError, match=cause):
        read_tools(tmp_path / "tools.json")
