import pytest

from ckpt_run.model.fingerprint import fingerprint_vocabulary, tokenizer_fingerprint


@pytest.mark.parametrize(
    "files",
    [
        {"vocab.txt": "a\r\nb\r\n<s>\r\n"},
        {"vocab.json": '{"b": 1, "a": 0}', "added_tokens.json": '{"<s>": 2}'},
        {"tokenizer.json": '{"model": {"vocab": [["a", 0], ["b", -1], ["<s>", 0]]}}'},
        {
            "tokenizer.json": '{"model": {"vocab": {"a": 0, "b": 1}},'
            ' "added_tokens": [{"id": 2, "content": "<s>"}]}'
        },
    ],
)
def test_the_fingerprint_follows_the_vocabulary_not_its_file(tmp_path, files):
    assert tokenizer_fingerprint(tmp_path) is None
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    assert tokenizer_fingerprint(tmp_path) == fingerprint_vocabulary({"a": 0, "b": 1, "<s>": 2})
    assert tokenizer_fingerprint(tmp_path) != fingerprint_vocabulary({"a": 1, "b": 0, "<s>": 2})
