"""A row is cut from the row alone as `tokenizers` cuts the texts behind it."""

import pytest
from run_packages import encoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from coreml_run import InputError, PackageError, token_layout
from coreml_run.mlpackage import metadata
from manifest_common import Row

FRAMES = {
    "bert": processors.BertProcessing(("w2", 2), ("w1", 1)),
    "roberta": processors.RobertaProcessing(("w2", 2), ("w1", 1)),
    "none": None,
    "xlnet": processors.TemplateProcessing(
        "$A w2 w1:2", "$A w2 $B:1 w2:1 w1:2", [("w1", 1), ("w2", 2)]
    ),
}
DECLARED = {
    "none": '{"single": [[], []], "pair": [[], [], []], "types": [0, 1]}',
    "xlnet": '{"single": [[], [2, 1]], "pair": [[], [2], [2, 1]], "types": [0, 1]}',
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("frame", "with_types"), [(f, t) for f in FRAMES for t in (False, True) if t or f != "none"]
)
def test_texts_and_pairs_are_cut_as_the_tokenizer_would(tmp_path, frame, with_types, side):
    declared = {metadata.TRUNCATION_SIDE: side, metadata.SPECIAL_TOKENS: DECLARED.get(frame, "")}
    layout = token_layout(encoder(tmp_path / "m.mlpackage", declared))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
    tokenizer.pre_tokenizer, tokenizer.post_processor = pre_tokenizers.Whitespace(), FRAMES[frame]

    def row(texts):
        found = tokenizer.encode(*texts)
        return Row(found.ids, found.attention_mask, found.type_ids if with_types else None)

    for lengths in ([12], [12, 1], [1, 12], [7, 7], [7, 6], [6, 7], [2, 2]):
        texts = [" ".join(f"w{9 + 20 * t + i}" for i in range(n)) for t, n in enumerate(lengths)]
        tokenizer.no_truncation()
        whole = row(texts)
        tokenizer.enable_truncation(layout.context, direction=side)
        assert layout.fit(whole) == row(texts)


def test_packed_texts_are_cut_at_the_end_and_a_strange_pair_is_refused(tmp_path):
    layout = token_layout(encoder(tmp_path / "m.mlpackage"))
    packed = [1, 5, 2, 6, 7, 2, 8, 9, 10, 2]
    assert layout.fit(packed).input_ids == [1, 5, 2, 6, 7, 2, 8, 2]
    # As in XLNet, the token that closes the row is not the one that parts the texts.
    pair = Row([5, 6, 7, 8, 2, 9, 9, 9, 2, 1], [1] * 10, [0] * 5 + [1] * 4 + [2])
    with pytest.raises(InputError, match=r"10 tokens cannot be cut .* --seq-len 8"):
        layout.fit(pair)
    with pytest.raises(PackageError, match="special_tokens is damaged"):
        token_layout(encoder(tmp_path / "odd.mlpackage", {metadata.SPECIAL_TOKENS: "[1]"}))
