"""Making and running assets in this process, which is quicker. Without Core AI, importers skip."""

import os
import tempfile
from pathlib import Path

import export_models
import numpy as np
import pytest

from coreml_export_llm import ExportOptions, export
from coreml_run import open_package
from coreml_to_coreai.planning.calls import engine_calls, plain_calls

os.environ.setdefault("USE_LOCAL_COREAI", "1")
pytest.importorskip("coreai", reason="coreai-core has no wheel for this system")

from coreml_to_coreai.translating.running import run_widened
from coreml_to_coreai.translating.writing import write_asset


def exported(model, folder, **options):
    options = ExportOptions(**{"context": 32, "verify": False, "compile": False} | options)
    return export(model, folder, options).output.path


def tiny_bundle(folder, family="llama", fields=None, **options):
    """The transformers model, and its bundle."""
    model = export_models.make_model(family, **fields or {})
    return model, exported(export_models.save(model, folder / "tiny"), folder / "bundle", **options)


def run(source, *runs):
    with tempfile.TemporaryDirectory() as folder:
        write_asset(source, asset := Path(folder, "x.aimodel"))
        return run_widened(asset, runs)


def predict(source, *calls, function=None):
    """The outputs of consecutive calls."""
    arrays = [{name: np.asarray(value) for name, value in call.items()} for call in calls]
    return run(source, plain_calls(open_package(source).function(function), arrays))[0]


def decoding(bundle, ids):
    """A prefill, a second chunk and two steps."""
    chunks = [ids[:-6], ids[-6:-2], ids[-2:-1], ids[-1:]]
    return engine_calls(open_package(bundle).function(), chunks)


def logits_of(outputs):
    return np.concatenate([each["logits"][0] for each in outputs])
