"""Token rows through encoders and the three language model interfaces."""

import numpy as np
import pytest
from run_packages import (
    CONTEXT,
    TABLE,
    VOCAB,
    build,
    ct,
    dense,
    encoder,
    ints,
    language_model,
    lm_reference,
    mb,
)

from coreml_run import InputError, Model, PackageError, Session, run_row, takes_tokens, token_layout
from coreml_run.mlpackage import metadata

INTERFACES = ["stateful", "swift-transformers", "logits"]
IDS = np.random.default_rng(0).integers(0, VOCAB, CONTEXT).tolist()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_session_prefills_and_decodes_to_the_end_of_the_context(path, interface):
    model = Model(language_model(path, interface, max_query=4))
    layout = token_layout(model.package)
    assert (layout.interface, layout.context, layout.vocab_size) == (interface, CONTEXT, VOCAB)
    session = Session(model)
    parts = [IDS[:9], IDS[9:14], IDS[14:15], IDS[15:]]
    logits = np.concatenate([session.feed(part) for part in parts])
    np.testing.assert_allclose(logits, lm_reference(IDS), atol=0.02)
    with pytest.raises(InputError, match="17 tokens do not fit the context of 16"):
        session.feed([1])
    session.reset()
    np.testing.assert_allclose(session.feed(IDS[5:7]), lm_reference(IDS[5:7]), atol=0.02)


@pytest.mark.parametrize("interface", INTERFACES)
def test_padding_in_a_row_is_dropped_and_a_long_row_is_cut(path, interface):
    model = Model(language_model(path, interface))
    row = {"input_ids": [0, 0, *IDS[:5], 0], "attention_mask": [0, 0, 1, 1, 1, 1, 1, 0]}
    np.testing.assert_allclose(run_row(model, row), lm_reference(IDS[:5]), atol=0.02)
    np.testing.assert_allclose(run_row(model, IDS * 2), lm_reference(IDS), atol=0.02)


def test_swift_transformers_gets_that_librarys_mask(path):
    prefill, step = token_layout(language_model(path, "swift-transformers")).calls(IDS[:6], steps=1)
    assert prefill.inputs["causalMask"].shape == (1, 1, 1, 6)
    assert step.inputs["causalMask"].shape == (1, 1, 1, 7)
    assert not prefill.inputs["causalMask"].any()


def test_an_encoder_is_padded_and_keeps_its_closing_token(path):
    model = Model(encoder(path, {metadata.PAD_ID: "7"}))
    layout = token_layout(model.package)
    (call,) = layout.calls([1, 2, 3])
    assert call.inputs["input_ids"].tolist() == [[1, 2, 3, 7, 7, 7, 7, 7]]
    assert call.real.tolist() == [True] * 3 + [False] * 5
    np.testing.assert_allclose(run_row(model, [1, 2, 3]), TABLE[1:4].sum(0), atol=0.01)
    assert layout.fit(range(12)).input_ids == [0, 1, 2, 3, 4, 5, 6, 11]
    with pytest.raises(InputError, match="not a language model"):
        Session(model)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (ct.EnumeratedShapes([(1, 16), (1, 2), (1, 4)]), (1, 4)),
        (ct.Shape((ct.RangeDim(1, 4), ct.RangeDim(1, 8))), (1, 3)),
        (ct.Shape((1, ct.RangeDim(5, 8))), (1, 5)),
        (ct.Shape((2, 6)), (2, 6)),
        (ct.Shape((6,)), (6,)),
    ],
)
def test_a_row_takes_the_smallest_shape_that_holds_it(path, shape, expected):
    def body(input_ids):
        return mb.gather(x=TABLE, indices=input_ids)

    inputs = [ct.TensorType("input_ids", shape)]
    package = build(path, body, ints(*shape.symbolic_shape), inputs=inputs)
    assert token_layout(package).calls([1, 2, 3])[0].inputs["input_ids"].shape == expected
    np.testing.assert_array_equal(run_row(Model(package), [1, 2, 3]), TABLE[1:4])


@pytest.mark.parametrize("length", [8, 32])
def test_a_pooled_vector_is_whole_even_if_it_is_as_wide_as_the_row_is_long(path, length):
    def body(input_ids):
        return mb.relu(x=mb.reduce_max(x=mb.gather(x=TABLE, indices=input_ids), axes=[1]))

    result = run_row(Model(build(path, body, ints(1, length))), [1, 2, 3])
    np.testing.assert_array_equal(result, TABLE[:4].max(0).clip(0))


def test_one_score_per_token_loses_its_padding(path):
    def body(input_ids):
        scores = mb.slice_by_size(
            x=mb.gather(x=TABLE, indices=input_ids), begin=[0, 0, 0], size=[1, 8, 1]
        )
        return mb.abs(x=mb.squeeze(x=scores, axes=[2]), name="start_logits")

    result = run_row(Model(build(path, body, ints(1, 8))), [1, 2, 3])
    np.testing.assert_array_equal(result, abs(TABLE[1:4, 0]))


def test_metadata_narrows_the_bounds(path):
    entries = {metadata.MAX_QUERY: "3", metadata.CONTEXT: "8", metadata.TOKENIZER: "abc"}
    layout = token_layout(language_model(path, "stateful", metadata=entries))
    assert [len(call.real) for call in layout.calls(IDS)] == [3, 3, 2]
    assert layout.fingerprint == "abc"


def test_what_does_not_fit_is_refused(tmp_path, path):
    with pytest.raises(InputError, match="token id 50 is outside"):
        run_row(Model(encoder(path)), [1, VOCAB])
    other = dense(tmp_path / "dense.mlpackage")
    assert not takes_tokens(other)
    with pytest.raises(InputError, match="which takes x"):
        token_layout(other)
    with pytest.raises(PackageError, match="not a whole number"):
        token_layout(encoder(tmp_path / "odd.mlpackage", {metadata.PAD_ID: "None"}))


@pytest.mark.parametrize("pad", [-1, VOCAB, 2**70])
def test_a_pad_id_outside_the_table_is_not_used(path, pad):
    encoder(path)
    (path.parent / "metadata.json").write_text(f'{{"pad_token_id": {pad}}}')
    np.testing.assert_allclose(run_row(Model(path.parent), [4]), TABLE[4])
