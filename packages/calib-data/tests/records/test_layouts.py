"""Every text of a record reaches the rows, or the command stops and says why."""

import pytest
from calib_fixtures import ids, reference, texts, write, write_llama

from calib_data import prepare
from manifest_common import ToolError, UsageError

Q, A, B, P = "Who built it?", "The weavers did.", "Nobody did.", "The mill is by the river."
USER = {"role": "user", "content": Q}
BOTH = [f"user:{Q}</s>assistant:{answer}</s>" for answer in (A, B)]


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"sentence": P, "question": Q, "label": "not entailed"}, (Q, P)),
        ({"query": Q, "passage": P}, (Q, P)),
        ({"sentence_A": A, "sentence_B": B}, (A, B)),
        ({"source": A, "target": B}, (A, B)),
        ({"article": P, "highlights": A}, (P, A)),
        ({"anchor": Q, "positive": A, "negative": [B]}, (Q, f"{A}\n\n{B}")),
        ({"context": P, "question": Q, "answers": {"text": [A, A], "start": [4]}}, (Q, f"{P} {A}")),
        ({"query": Q, "title": "Mills", "text": P}, (Q, f"Mills {P}")),
        ({"premise": A, "hypothesis": B, "context": P}, (A, f"{B} {P}")),
        ({"question": Q, "A": "monks", "B": "weavers", "C": "nobody"}, (Q, "monks weavers nobody")),
        ({"query": Q, "tools": [{"description": P}]}, (Q, P)),
        ({"input": Q, "output": A, "history": [[P, B]]}, (Q, f"{A} {P} {B}")),
        ({"system": P, "chat": f"USER: {Q}"}, f"{P} USER: {Q}"),
        ({"body": P, "subject": "Mills"}, f"Mills {P}"),
        ({"title": "Mills", "abstract": P}, f"Mills {P}"),
        ({"text": P, "content": P}, P),
        ({"text": P, "label_text": "a fact about a mill", "source": "the web", "target": 1}, P),
        ({"text": P, "title": "", "meta": {"note": "found on an old map"}}, P),
    ],
)
def test_texts_beside_the_first(bert, row, expected):
    assert ids(prepare([row], bert)) == [reference(bert).encode_batch([expected])[0].ids]


def test_joined_texts_never_run_together(llama, tmp_path):
    assert texts([{"body": P, "subject": "Mills"}], llama) == [f"Mills\n\n{P}"]
    plain = reference(llama)
    plain.post_processor = None
    plain.save(str(tmp_path / "tokenizer.json"))
    assert texts([{"query": Q, "passage": P}], tmp_path) == [f"{Q}\n\n{P}"]


def test_a_repeated_word_is_a_label_under_any_name(llama):
    rows = [{"question": f"Is {n} prime?", "subject": "algebra"} for n in range(4)]
    assert texts(rows, llama) == [row["question"] for row in rows]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "chosen": A, "rejected": B},
        {"question": Q, "response_a": A, "response_b": B, "winner": "a"},
        {"prompt": [USER], "chosen": [said(A)], "rejected": [said(B)]},
        {"conversations": [USER], "chosen": said(A), "rejected": said(B)},
        {"chosen": [USER, said(A)], "rejected": [USER, said(B)]},
        {"prompt": Q, "chosen": [USER, said(A)], "rejected": [USER, said(B)]},
        {
            "prompt": Q,
            "messages": [USER, said(A)],
            "chosen": [USER, said(A)],
            "rejected": [USER, said(B)],
        },
    ],
)
def test_each_answer_of_a_preference_is_a_record(llama, row):
    assert texts([row], llama) == BOTH


def test_preferences_as_plain_text(llama, tmp_path):
    assert texts([{"chosen": A, "rejected": B}], llama) == [A, B]
    row = {"system": "S", "prompt": Q, "chosen": A, "rejected": B}
    base = write_llama(tmp_path, chat_template=None)
    assert texts([row], base) == [f"S\n\n{Q}\n\n{A}", f"S\n\n{Q}\n\n{B}"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [USER], "response": A}, BOTH[0]),
        ({"messages": [USER, said(A)], "prompt": Q, "title": "A chat"}, BOTH[0]),
        ({"question": Q, "answer": A, "text": f"Q: {Q} A: {A}"}, BOTH[0]),
        ({"question": Q, "answer": A, "passage": P}, BOTH[0].replace(Q, f"{Q}\n\n{P}")),
        ({"question": Q, "answer": A, "explanation": P}, BOTH[0].replace(A, f"{A}\n\n{P}")),
        ({"instruction": Q, "output": A, "history": [[Q, B]]}, BOTH[1] + BOTH[0]),
        ({"query": Q, "response": A, "history": [[Q, B]]}, BOTH[1] + BOTH[0]),
        ({"inputs": Q, "targets": A}, BOTH[0]),
        ({"instruction": "", "output": A}, A),
        (
            {"instruction": Q, "input": B, "context": P, "output": A},
            BOTH[0].replace(Q, f"{Q}\n\n{B}\n\n{P}"),
        ),
    ],
)
def test_texts_beside_a_chat(llama, row, expected):
    assert texts([row], llama) == [expected]


@pytest.mark.parametrize("name", ["remarks", "review_title", "user_note"])
def test_text_in_an_unknown_column_stops_the_command_wherever_it_starts(llama, name):
    rows = [*({"text": f"row {n}"} for n in range(40)), {"text": A, name: P}]
    with pytest.raises(ToolError, match=f"item 40: the column '{name}' holds text too"):
        texts(rows, llama)
    assert texts(rows, llama, ignore_column=name)[-1] == A


@pytest.mark.parametrize("kinds", [2, 8])
def test_single_words_beside_longer_labels_are_ambiguous(llama, kinds):
    rows = [{"keyword": f"saw{n}", "aisle": f"power tools {n % kinds}"} for n in range(8)]
    with pytest.raises(ToolError, match="--text-column"):
        texts(rows, llama)


def test_calls_results_and_reasoning_written_as_parts(llama):
    call = {"type": "tool_use", "id": "c", "name": "tide", "input": {"at": "quay"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "4"}]}
    chat = [
        USER,
        said([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "value": "Wait"}, call]),
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
        said([{"type": "tool_call", "value": '{"name": "sail", "arguments": {}}'}]),
        {"role": "tool", "content": [{"type": "boat", "name": "Ada"}]},
    ]
    assert texts([chat], llama)[0].split("</s>")[1:-1] == [
        'assistant:Hm\n\nWait\n{"name": "tide", "arguments": {"at": "quay"}}',
        "tool:4",
        "user:So?",
        'assistant:{"name": "sail", "arguments": {}}',
        'tool:[{"type": "boat", "name": "Ada"}]',
    ]
    with pytest.raises(ToolError, match="unknown type 'verse'"):
        texts([[USER, said([{"type": "verse", "value": A}])]], llama)


def test_a_chat_is_fitted_to_a_template_that_would_skip_part_of_it(tmp_path):
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ m.tool_calls[0].function.arguments.a if m.tool_calls else m.content }};{% endfor %}"
    )
    model, call = (
        write_llama(tmp_path, chat_template=template),
        {"name": "f", "arguments": {"a": 1}},
    )
    written = '{"name": "f", "arguments": {"a": 1}}'
    system = {"role": "system", "content": "S"}
    chats = [
        [system, USER],
        [USER, said("") | {"tool_calls": [call]}],
        [USER, said(A) | {"tool_calls": [call]}],
        [USER, said("") | {"tool_calls": [call, call]}],
    ]
    assert texts(chats, model) == [
        f"S\n\n{Q};",
        f"{Q};1;",
        f"{Q};{A}\n{written};",
        f"{Q};{written}\n{written};",
    ]
    with pytest.raises(ToolError, match=r"item 0: .* leaves out text of message 2 \(system\)"):
        texts([[USER, system]], model)


def test_clean_reaches_chats(llama):
    assert texts([[{"role": "user", "content": " a\xa0b "}]], llama, clean=True) == ["user:a b</s>"]


@pytest.mark.parametrize(
    "option",
    [
        {"as_chat": True},
        {"clean": True},
        {"encoding": "cp1252"},
        {"format": "csv"},
        {"text_unit": "file"},
    ],
)
def test_an_option_that_no_source_has_a_use_for_is_refused(llama, tmp_path, option):
    flag = next(iter(option)).replace("_", "-")
    with pytest.raises(UsageError, match=f"--{flag} does nothing here"):
        prepare([[1, 2]], llama, **option)
    assert len(prepare(write(tmp_path / "a.txt", "text\nsome"), llama, **option)) > 0
