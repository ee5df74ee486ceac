"""The decoder without its head, inside another tool's program, against transformers."""

import export_models as models
import numpy as np
import pytest
import torch

import coreml_run
from coreml_export_llm import DecoderBody
from coreml_run.mlpackage.saving import program_to_spec, save_spec
from manifest_common import ToolError, open_checkpoint

LENGTHS = (16, 32)


def convert(folder, path, lengths):
    body = DecoderBody(open_checkpoint(folder), [models.tokens(12)], max(lengths))
    ct = coreml_run.import_coremltools()
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil import mil

    several = len(lengths) > 1
    shape = ct.EnumeratedShapes([(1, n) for n in lengths]) if several else (1, *lengths)
    declared = [ct.TensorType(name, shape, np.int32) for name in ("input_ids", "attention_mask")]
    inputs = {t.name: mb.placeholder(t.shape.symbolic_shape, t.dtype) for t in declared}
    with mil.Function(inputs, ct.target.iOS18 if several else ct.target.iOS17) as function:
        hidden = body.build(*function.inputs.values())
        assert hidden.shape[-1] == body.width
        function.set_outputs([mb.cast(x=hidden, dtype="fp32", name="hidden")])
    function.set_input_types(tuple(declared))
    program = mil.Program()
    program.add_function("main", function)
    save_spec(program_to_spec(program, body.weights, body.placed), path, body.weights)
    return coreml_run.load(path)


def assert_close(model, package, length):
    for count, left in [(length, 0), (11, 0), (11, length - 11), (1, 3)]:
        ids, pad = models.tokens(count), (left, length - left - count)
        inputs = {
            "input_ids": np.pad(np.array(ids, np.int32), pad)[None],
            "attention_mask": np.pad(np.ones(count, np.int32), pad)[None],
        }
        got = package.predict(inputs)["hidden"][0]
        assert np.isfinite(got).all()
        with torch.no_grad():
            wanted = model(torch.tensor([ids]), use_cache=False).last_hidden_state[0].numpy()
        error = np.linalg.norm(got[left : left + count] - wanted, axis=-1)
        assert (error < 0.02 * np.linalg.norm(wanted, axis=-1)).all()


@pytest.mark.parametrize(
    ("name", "fields"), [("qwen3", {}), ("gemma3", {"use_bidirectional_attention": True})]
)
@pytest.mark.parametrize("lengths", [LENGTHS[-1:], LENGTHS])
def test_an_embedder_saved_without_head_or_prefix(name, fields, lengths, tmp_path):
    model = models.make_model(name, **fields).model
    package = convert(models.save(model, tmp_path / "m"), tmp_path / "p.mlpackage", lengths)
    for length in lengths:
        assert_close(model, package, length)


def test_a_head_is_left_out_and_a_large_residual_is_rescaled(tmp_path):
    model = models.make_model("qwen3")
    model.model.layers[0].mlp.down_proj.weight.data *= 50000
    package = convert(models.save(model, tmp_path / "m"), tmp_path / "p.mlpackage", [16])
    assert_close(model.model, package, 16)


def test_what_cannot_be_built_is_named(llama):
    with pytest.raises(ToolError, match="linear_attention"):
        DecoderBody.check(models.make_config("qwen3.5").to_dict())
    with pytest.raises(ToolError, match="use_bidirectional_attention"):
        DecoderBody.check({"model_type": "qwen3", "use_bidirectional_attention": True})
    with pytest.raises(ToolError, match="max_position_embeddings"):
        DecoderBody(open_checkpoint(llama), [[1]], 257)
    with pytest.raises(ToolError, match="probe_rows"):
        DecoderBody(open_checkpoint(llama), [[]], 16)
