"""Calling an op: straight from the table, or through a converted package."""

import numpy as np
import torch

from coreml_run import Model, Package, import_coremltools
from coreml_run.engine.binding import signature
from coreml_run.engine.opdef import Context
from coreml_run.engine.ops import OPS


def call(name, opset=18, **arguments):
    function = OPS[name].function
    if signature(function).takes_context:
        arguments["ctx"] = Context(None, opset, torch.device("cpu"), None)
    return function(**arguments)


def predict(build, opset=18, **inputs):
    """The outputs of `build(mb, **inputs)`, converted with no optimisation, in order."""
    ct = import_coremltools()
    from coremltools.converters.mil.mil import Builder, Function, Program, types

    target = getattr(ct.target, f"iOS{opset}")
    placeholders = {
        name: Builder.placeholder(array.shape, types.numpy_type_to_builtin_type(array.dtype))
        for name, array in inputs.items()
    }
    program = Program()
    with Function(placeholders, opset_version=target) as function:
        outputs = build(Builder, **function.inputs)
        function.set_outputs(list(outputs) if isinstance(outputs, list | tuple) else [outputs])
        program.add_function("main", function)
    converted = ct.convert(
        program,
        minimum_deployment_target=target,
        pass_pipeline=ct.PassPipeline.EMPTY,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
    )
    model = Model(Package.from_spec(converted.get_spec(), converted.weights_dir))
    return list(model.predict(inputs).values())


def noise(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape).astype(np.float32))
