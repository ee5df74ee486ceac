"""Saving a MIL program as it is written, with no graph pass."""

from coreml_run.mlpackage.saving import WeightFile, program_to_spec, save_spec


def save_program(program, path, metadata=None):
    weights = WeightFile()
    spec = program_to_spec(program, weights)
    spec.description.metadata.userDefined.update(metadata or {})
    save_spec(spec, path, weights)
