import json
import shutil
from typing import NamedTuple

import export_models
import pytest

from coreml_export_llm import ExportOptions, cli, export


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *words, code=1):
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.code, self.out, len(errors)) == (code, "", 1), self
        assert "unexpected" not in self.err and all(word in errors[0] for word in words), self.err


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """The command line, in a scratch folder, on a machine that is no Mac unless it pretends."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platform.mac_ver", lambda: ("", ("", "", ""), ""))

    def call(*args):
        capsys.readouterr()
        return Done(cli.main([str(arg) for arg in args]), *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def llama_model():
    return export_models.make_model()


@pytest.fixture(scope="session")
def llama(llama_model, tmp_path_factory):
    return export_models.save(llama_model, tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def editable(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "tiny")


@pytest.fixture(scope="session")
def llama_bundle(llama, tmp_path_factory):
    options = ExportOptions(context=48, verify=False, compile=False)
    return export(llama, tmp_path_factory.mktemp("bundles") / "bundle", options).output.path
