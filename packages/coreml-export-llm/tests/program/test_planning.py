"""What is known of a package before it is built, and that it is built once."""

import export_models as models
import pytest
from export_tiers import palettized

from coreml_export_llm import ExportOptions, estimate, export
from coreml_export_llm.program import assembly
from coreml_export_llm.program.export_plan import make_plan
from coreml_run.mlpackage import limits
from manifest_common import ToolError
from manifest_common.model.source import locate_model


@pytest.fixture
def built(monkeypatch):
    """Each program that is serialized."""
    programs, serialize = [], assembly.program_to_spec

    def counted(program, *rest):
        programs.append(program)
        return serialize(program, *rest)

    monkeypatch.setattr(assembly, "program_to_spec", counted)
    return programs


@pytest.mark.parametrize(
    ("interface", "weights"),
    [("logits", "fp16"), ("logits", "int4"), ("anemll", "int8"), ("logits", "palette")],
)
def test_the_matrices_give_a_close_lower_bound(tmp_path, built, interface, weights):
    if weights == "palette":
        palettized(tmp_path)
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 16}
        models.save(models.make_model(**sizes), tmp_path)
    options = ExportOptions(interface, 64, weights, verify=False)
    plan = make_plan(locate_model(tmp_path), options)
    assert not built
    assert 0 < estimate(tmp_path, options).bundle_bytes - plan.least_bytes < 150_000


@pytest.mark.parametrize(("interface", "files"), [("stateful", 1), ("anemll", 4)])
def test_a_rescaled_model_is_built_once(tmp_path, built, monkeypatch, interface, files):
    model = models.make_model(intermediate_size=1024)
    model.model.layers[0].mlp.down_proj.weight.data *= 20000
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 700_000)  # room for one layer
    options = ExportOptions(interface, 64, verify=False, compile=False)
    manifest = export(models.save(model, tmp_path / "m"), tmp_path / "b", options)
    assert manifest.results["activations"]["residual_scale"] < 1
    assert len(built) == files


def test_a_limit_is_kept_to_the_byte_and_a_hopeless_one_costs_no_work(llama, tmp_path, monkeypatch):
    def attempt(limit):
        options = ExportOptions(context=16, verify=False, compile=False, max_bytes=limit)
        with pytest.raises(ToolError, match=f"needs {size:,} bytes"):
            export(llama, tmp_path / "b", options)

    size = estimate(llama, ExportOptions(context=16)).bundle_bytes
    attempt(size - 1)
    monkeypatch.setattr("coreml_export_llm.commands.exporting.measure_peaks", None)
    attempt(size // 2)
    assert not list(tmp_path.iterdir())
