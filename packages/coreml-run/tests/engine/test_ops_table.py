"""The op table against coremltools' own list of ops."""

import pytest

from coreml_run import import_coremltools
from coreml_run.engine.binding import BUILT_IN, signature
from coreml_run.engine.ops import OPS

# The first never leaves the converter; only its neural-network backend writes the second.
NOT_IN_ML_PROGRAMS = {"_const_symbolic", "conv_quantized"}


@pytest.fixture(scope="module")
def registry():
    import_coremltools()
    from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

    return SSAOpRegistry.core_ops


def test_the_table_has_exactly_the_ops_of_ml_programs(registry):
    assert set(OPS) == set(registry) - set(BUILT_IN) - NOT_IN_ML_PROGRAMS


def test_each_version_of_each_op_finds_its_parameters(registry):
    for name, row in OPS.items():
        ours = signature(row.function)
        for version, definition in registry[name].items():
            inputs = definition.input_spec.input_types
            theirs = {key for key in inputs if not key.startswith("_")}
            always = {key for key in theirs if not inputs[key].optional}
            assert theirs <= set(ours.passing), (name, version)
            assert ours.required <= always, (name, version)


def test_an_in_place_variant_has_the_signature_of_its_op():
    rows = [row for row in OPS.values() if row.in_place]
    assert rows
    for row in rows:
        assert signature(row.in_place) == signature(row.function)
