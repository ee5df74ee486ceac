"""Tiny packages for the runtime's tests, built with Apple's MIL builder."""

import json

import numpy as np
from run_saving import save_program

from coreml_run import Package, import_coremltools, open_package
from coreml_run.cli import main

ct = import_coremltools(torch_frontend=True)

from coremltools.converters.mil import Builder as mb  # noqa: E402
from coremltools.converters.mil.mil import types  # noqa: E402

IOS18 = ct.target.iOS18
VOCAB, WIDTH, CONTEXT = 50, 32, 16
_rng = np.random.default_rng(0)
TABLE = _rng.normal(0, 0.4, (VOCAB, WIDTH)).astype(np.float16)
WEIGHT = _rng.normal(0, 0.3, (WIDTH, WIDTH)).astype(np.float16)


def half(*shape):
    return mb.TensorSpec(shape, types.fp16)


def ints(*shape):
    return mb.TensorSpec(shape, types.int32)


def state(*shape):
    return mb.StateTensorSpec(shape, types.fp16)


def build(path, body, *specs, inputs=None, metadata=None):
    """Save `body` exactly as written, with no graph pass, and open it."""
    program = mb.program(input_specs=list(specs), opset_version=IOS18)(body)
    if inputs:
        program.functions["main"].set_input_types(tuple(inputs))
    save_program(program, path, metadata)
    return open_package(path)


def convert(path, body, *specs, **options):
    """Save `body` through Apple's converter, which adds image and classifier handling."""
    program = mb.program(input_specs=list(specs), opset_version=IOS18)(body)
    model = ct.convert(program, minimum_deployment_target=IOS18, skip_model_load=True, **options)
    model.save(str(path))
    return open_package(path)


def edited(package, change):
    """A package in memory whose specification `change` has altered."""
    spec = type(package.spec)()
    spec.CopyFrom(package.spec)
    change(spec)
    return Package.from_spec(spec, package.weights_dir)


def operations(spec):
    function = spec.mlProgram.functions["main"]
    return function.block_specializations[function.opset].operations


def dense(path, weight=WEIGHT):
    def body(x):
        hidden = mb.relu(x=mb.linear(x=x, weight=WEIGHT, name="first"), name="active")
        return mb.linear(x=hidden, weight=weight, name="logits")

    return build(path, body, half(1, WIDTH))


def dense_reference(x):
    weight = WEIGHT.astype(np.float32)
    return np.maximum(x @ weight.T, 0) @ weight.T


def classifier(path, color="RGB", labels=("red", "green", "blue")):
    """Scores each class by the mean of one channel of an image 6 high and 8 wide."""

    def body(image):
        return mb.softmax(x=mb.reduce_mean(x=image, axes=[2, 3]))

    image = ct.ImageType("image", (1, 3, 6, 8), scale=0.02, color_layout=ct.colorlayout[color])
    config = ct.ClassifierConfig(list(labels))
    return convert(
        path, body, mb.TensorSpec((1, 3, 6, 8)), inputs=[image], classifier_config=config
    )


def encoder(path, metadata=None):
    """The sum of the real tokens' embeddings, over 8 positions."""

    def body(input_ids, attention_mask):
        keep = mb.expand_dims(x=mb.cast(x=attention_mask, dtype="fp16"), axes=[2])
        hidden = mb.mul(x=mb.gather(x=TABLE, indices=input_ids), y=keep)
        return mb.reduce_sum(x=hidden, axes=[1], name="embedding")

    return build(path, body, ints(1, 8), ints(1, 8), metadata=metadata)


def lm_reference(ids):
    """One layer of causal attention, in NumPy."""
    table = TABLE.astype(np.float64)
    x = table[ids]
    scores = np.exp(x @ x.T + np.triu(np.full((len(ids),) * 2, -np.inf), 1))
    return (scores / scores.sum(-1, keepdims=True)) @ x @ WEIGHT.T @ table.T


def _attend(x, keys, mask):
    scores = mb.add(x=mb.matmul(x=x, y=keys, transpose_y=True), y=mask)
    mixed = mb.matmul(x=mb.softmax(x=scores), y=keys)
    return mb.linear(x=mb.linear(x=mixed, weight=WEIGHT, name="out"), weight=TABLE, name="logits")


def _vector(*items):
    return mb.concat(values=[[item] if isinstance(item, int) else item for item in items], axis=0)


def language_model(path, interface, max_query=CONTEXT, stale=False, metadata=None):
    """`lm_reference` behind an interface. `stale` reads the cache as it was before the write."""
    causal = np.triu(np.full((1, CONTEXT, CONTEXT), -np.inf, np.float16), 1)
    if interface == "logits":

        def stateless(input_ids):
            x = mb.gather(x=TABLE, indices=input_ids)
            return _attend(x, x, causal)

        return build(path, stateless, ints(1, CONTEXT), metadata=metadata)

    swift = interface == "swift-transformers"

    def body(inputIds, causalMask, keyCache):
        count = mb.slice_by_size(x=mb.shape(x=inputIds), begin=[1], size=[1])
        end = mb.sub(
            x=mb.slice_by_size(x=mb.shape(x=causalMask), begin=[3], size=[1]), y=int(swift)
        )
        start = mb.sub(x=end, y=count)
        x = mb.gather(x=TABLE, indices=inputIds)
        old = mb.read_state(input=keyCache)
        stop = _vector(1, end, WIDTH)
        new = mb.slice_update(x=old, update=x, begin=_vector(0, start, 0), end=stop)
        new = mb.coreml_update_state(state=keyCache, value=new)
        keys = mb.slice_by_index(x=old if stale else new, begin=[0, 0, 0], end=stop, name="keys")
        if swift:
            mask = mb.slice_by_index(x=causal, begin=_vector(0, start, 0), end=_vector(1, end, end))
        else:
            mask = mb.squeeze(x=causalMask, axes=[0])
        return _attend(x, keys, mask)

    query, width = ct.RangeDim(1, max_query), ct.RangeDim(1 + swift, CONTEXT + swift)
    shapes = [ct.Shape((1, query)), ct.Shape((1, 1, 1 if swift else query, width))]
    specs = ints(*shapes[0].symbolic_shape), half(*shapes[1].symbolic_shape)
    inputs = [ct.TensorType("inputIds", shapes[0]), ct.TensorType("causalMask", shapes[1])]
    return build(path, body, *specs, state(1, CONTEXT, WIDTH), inputs=inputs, metadata=metadata)


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run_cli(capsys, *arguments):
    """The exit code, stdout and stderr of a command."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()
