"""Tiny seeded programs with outlier channels, and the data to feed them."""

import json

import numpy as np
from run_saving import save_program
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from coreml_run import Model, import_coremltools, open_package

ct = import_coremltools()
from coremltools.converters.mil import Builder as mb  # noqa: E402
from coremltools.converters.mil.mil import Function, Program, types  # noqa: E402

VOCAB, WIDTH, LENGTH, CONTEXT = 96, 64, 16, 32
HALF = np.float16


class Weights:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, scale=None):
        scale = scale or np.prod(shape[1:]) ** -0.5
        return (self.random.normal(size=shape) * scale).astype(HALF)

    def linear(self, x, outputs, name, damp=1):
        weight = mb.const(val=self.normal(outputs, x.shape[-1]) / damp, name=f"{name}_weight")
        return mb.linear(x=x, weight=weight, bias=self.normal(outputs, scale=0.1), name=name)

    def conv(self, x, outputs, name, kernel=3, **options):
        shape = (outputs, x.shape[1] // options.get("groups", 1), kernel, kernel)
        weight = mb.const(val=self.normal(*shape) * HALF(1.4), name=f"{name}_weight")
        return mb.conv(x=x, weight=weight, pad_type="same", name=name, **options)


def outliers(width=WIDTH):
    """Norm weights with two channels far above the rest, as trained transformers have."""
    gains = np.linspace(0.7, 1.3, width)
    gains[[3, 40]] = 60, 25
    return gains.astype(HALF)


def program_of(build, inputs, target=ct.target.iOS17):
    mb.name_count.clear()
    with Function(inputs, opset_version=target) as function:
        outputs = build(*function.inputs.values())
        function.set_outputs(list(outputs) if isinstance(outputs, tuple) else [outputs])
    program = Program()
    program.add_function("main", function)
    return program


def save(path, build, inputs, target=ct.target.iOS17, metadata=None):
    save_program(program_of(build, inputs, target), path, metadata)
    return path


def floats(*shape):
    return mb.TensorSpec(shape, types.fp16)


def token_inputs():
    return {n: mb.TensorSpec((1, LENGTH), types.int32) for n in ("input_ids", "attention_mask")}


def encoder(path, target=ct.target.iOS17, pad_value=None):
    """One post-norm block. `pad_value` makes the embedding of padding an extreme."""
    w = Weights()

    def build(ids, mask):
        table = w.normal(VOCAB, WIDTH, scale=1)
        if pad_value:
            table[0] = pad_value
        x = mb.gather(
            x=mb.const(val=table, name="table"), indices=mb.add(x=ids, y=mb.mul(x=ids, y=0))
        )
        x = w.linear(x, WIDTH, "project")
        x = mb.layer_norm(x=x, axes=[-1], gamma=outliers(), epsilon=HALF(1e-5), name="norm")
        real = mb.cast(x=mask, dtype="fp16")
        bias = mb.reshape(x=mb.mul(x=mb.sub(x=HALF(1), y=real), y=HALF(-1e4)), shape=[1, 1, -1])
        q, k, v = (w.linear(x, WIDTH, name, outliers()) for name in ("query", "key", "value"))
        scores = mb.mul(x=mb.matmul(x=q, y=k, transpose_y=True), y=HALF(0.125))
        attended = mb.matmul(x=mb.softmax(x=mb.add(x=scores, y=bias)), y=v, name="attended")
        x = mb.add(x=x, y=w.linear(attended, WIDTH, "out"), name="residual")
        x = mb.real_div(x=x, y=outliers())
        y = mb.layer_norm(
            x=x, axes=[-1], gamma=outliers(), epsilon=HALF(1e-5), beta=w.normal(WIDTH, scale=0.1)
        )
        y = mb.relu(x=w.linear(y, 2 * WIDTH, "up", outliers()), name="hidden")
        x = mb.add(x=x, y=w.linear(y, WIDTH, "down"))
        pooled = mb.reduce_sum(x=mb.mul(x=x, y=mb.expand_dims(x=real, axes=[-1])), axes=[1])
        return mb.identity(x=pooled, name="embedding")

    return save(path, build, token_inputs(), target, {"author's note": "kept"})


def _rms_norm(x):
    doubled = mb.concat(values=[x, mb.mul(x=x, y=HALF(-1))], axis=-1)
    normed = mb.layer_norm(x=doubled, axes=[-1], gamma=np.tile(outliers(), 2), epsilon=HALF(1e-5))
    return mb.slice_by_index(
        x=normed, begin=[0, 0, 0], end=[0, 0, WIDTH], end_mask=[True, True, False]
    )


def decoder(path, layers=2):
    """A stateful decoder with a tied table, a looked-up rotary table and a ranged query."""
    w, ranged = Weights(), [ct.RangeDim(1, CONTEXT, 1) for _ in range(2)]
    query, end = (dimension.symbol for dimension in ranged)

    def build(ids, mask, keys, values):
        table = mb.const(val=w.normal(VOCAB, WIDTH, scale=0.3), name="table")
        stop = mb.gather(x=mb.shape(x=mask), indices=3)
        start = mb.sub(x=stop, y=mb.gather(x=mb.shape(x=ids), indices=1))
        angles = np.outer(np.arange(CONTEXT), np.geomspace(1, 1e-3, WIDTH))
        rotary = mb.const(val=np.cos(angles).astype(HALF), name="rotary")
        turn = mb.gather(x=rotary, indices=mb.range_1d(start=start, end=stop, step=1))
        caches = {"key": mb.read_state(input=keys), "value": mb.read_state(input=values)}
        x = mb.gather(x=table, indices=ids)
        for layer in range(layers):
            h = _rms_norm(x)
            q, k, v = (w.linear(h, WIDTH, f"l{layer}_{n}", outliers()) for n in "qkv")
            seen = {}
            for name, state, new in (("key", keys, mb.mul(x=k, y=turn)), ("value", values, v)):
                until = mb.concat(values=[layer + 1, stop, WIDTH], axis=0)
                begin = mb.concat(values=[layer, start, 0], axis=0)
                updated = mb.slice_update(x=caches[name], update=new, begin=begin, end=until)
                caches[name] = mb.coreml_update_state(state=state, value=updated)
                window = mb.slice_by_index(x=caches[name], begin=[layer, 0, 0], end=until)
                seen[name] = mb.reshape(x=window, shape=[1, -1, WIDTH])
            scores = mb.matmul(x=mb.mul(x=q, y=turn), y=seen["key"], transpose_y=True)
            scores = mb.add(x=mb.mul(x=scores, y=HALF(0.2)), y=mb.squeeze(x=mask, axes=[0]))
            attended = mb.matmul(x=mb.softmax(x=scores), y=seen["value"])
            x = mb.add(x=x, y=w.linear(attended, WIDTH, f"l{layer}_o"))
            h = _rms_norm(x)
            gate, up = (w.linear(h, 96, f"l{layer}_{n}", outliers()) for n in ("gate", "up"))
            gains = np.where(np.arange(96) == 7, 30, 1).astype(HALF)
            product = mb.mul(x=mb.silu(x=gate), y=mb.mul(x=up, y=gains))
            x = mb.add(x=x, y=w.linear(product, WIDTH, f"l{layer}_down", gains))
        return mb.linear(x=mb.layer_norm(x=x, axes=[-1]), weight=table, name="logits")

    cache = (layers, CONTEXT, WIDTH)
    inputs = {
        "inputIds": mb.TensorSpec((1, query), types.int32),
        "causalMask": floats(1, 1, query, end),
        "keyCache": mb.StateTensorSpec(cache, types.fp16),
        "valueCache": mb.StateTensorSpec(cache, types.fp16),
    }
    program = program_of(build, inputs, ct.target.iOS18)
    program.functions["main"].set_input_types(
        (
            ct.TensorType("inputIds", (1, ranged[0]), np.int32),
            ct.TensorType("causalMask", (1, 1, *ranged), HALF),
        )
    )
    save_program(program, path, {"corefit.weights": "fp16"})
    return path


def bundle(folder):
    decoder(folder / "tiny.mlpackage")
    (folder / "tokenizer").mkdir()
    Tokenizer(WordLevel({"é": 0}, "é")).save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tiny.mlmodelc").mkdir()
    (folder / "tiny.mlmodelc" / "coremldata.bin").write_bytes(b"float16")
    (folder / "README.md").write_text("# tiny\n- Weights: fp16\n- Context: 32\n")
    described = {"bundle_name": "tiny", "tokenizer_dir": "tokenizer", "weights": "fp16"}
    (folder / "metadata.json").write_text(json.dumps(described))
    return folder


def residual_network(x):
    w = Weights()
    x = mb.relu(x=w.conv(x, 96, "stem"), name="stem_relu")
    x = mb.max_pool(x=x, kernel_sizes=[2, 2], strides=[2, 2], pad_type="valid", name="pool")
    y = mb.relu(x=w.conv(x, 32, "squeeze", 1), name="squeeze_relu")
    y = mb.relu(x=w.conv(y, 32, "grouped", groups=2), name="grouped_relu")
    x = mb.relu(x=mb.add(x=w.conv(y, 96, "expand", 1), y=x, name="join"), name="join_relu")
    x = mb.reduce_mean(x=x, axes=[2, 3], name="features")
    return mb.softmax(x=w.linear(x, 24, "head"), name="probabilities")


def convnet(path, target=ct.target.iOS17):
    return save(path, residual_network, {"pixels": floats(1, 3, 12, 12)}, target)


def image_classifier(path, target=ct.target.iOS17):
    """As stock coremltools converts one: its passes, an image input and classifier outputs."""

    def build(image):
        return mb.cast(x=residual_network(mb.cast(x=image, dtype="fp16")), dtype="fp32", name="p")

    model = ct.convert(
        program_of(build, {"image": mb.TensorSpec((1, 3, 12, 12))}, target),
        inputs=[ct.ImageType("image", (1, 3, 12, 12), scale=1 / 127, bias=[-1, -1, -1])],
        classifier_config=ct.ClassifierConfig([f"class {index}" for index in range(24)]),
        minimum_deployment_target=target,
        skip_model_load=True,
    )
    model.author = "A test"
    model.save(str(path))
    return path


def token_rows(count=24, seed=1, longest=LENGTH):
    random = np.random.default_rng(seed)
    return [random.integers(1, VOCAB, random.integers(4, longest)).tolist() for _ in range(count)]


def write_rows(path, rows):
    lines = (json.dumps({"input_ids": row, "attention_mask": [1] * len(row)}) for row in rows)
    path.write_text("\n".join(lines) + "\n")
    return path


def write_arrays(path, shape, count=16, name="x", seed=1):
    np.savez(path, **{name: np.random.default_rng(seed).normal(size=(count, *shape))})
    return path


def ops_of(path, op_type=None):
    return [op for op in open_package(path).function().block.ops if op_type in (None, op.type)]


def quantized_edges(path):
    """(reader's name, parameter) wherever an op reads a dequantized activation."""
    function = open_package(path).function()
    return {
        (op.name, parameter)
        for op in function.block.ops
        for parameter, bindings in op.inputs.items()
        if op.type != "quantize"
        and any(
            b in function.producers and function.producers[b].type == "dequantize" for b in bindings
        )
    }


def predict(path, inputs, **options):
    (output,) = Model(path, **options).predict(inputs).values()
    return output
