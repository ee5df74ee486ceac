"""A stand-in for a Mac's compiler, below coremltools' own `compile_model`."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import coreml_run


def pretend_mac(monkeypatch, failure=None, version="15.1"):
    def compile_model(package):
        if failure:
            raise RuntimeError(failure)
        compiled = Path(tempfile.mkdtemp(".mlmodelc"))
        (compiled / "coremldata.bin").write_bytes(Path(package, "Manifest.json").read_bytes())
        return str(compiled)

    utils = coreml_run.import_coremltools().models.utils
    bridge = SimpleNamespace(_MLModelProxy=SimpleNamespace(compileModel=compile_model))
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", bridge)
    monkeypatch.setattr(utils, "_macos_version", lambda: (15, 1))
    monkeypatch.setattr("platform.mac_ver", lambda: (version, ("", "", ""), "arm64"))
