import json
from dataclasses import dataclass

import pytest
import w8a8_models as models

from coreml_w8a8 import cli


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *words, code=1):
        assert (self.code, self.out) == (code, ""), self.err
        line = self.err.splitlines()[-1]
        assert line.startswith("error: ") and self.err.count("error: ") == 1
        assert all(word in line for word in words), line
        return True


@pytest.fixture
def command(capsys):
    def run(*args):
        capsys.readouterr()
        code = cli.main([str(arg) for arg in args])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@pytest.fixture(scope="session")
def encoder(sources):
    return models.encoder(sources / "encoder.mlpackage")


@pytest.fixture(scope="session")
def bundle(sources):
    return models.bundle(sources / "bundle")


@pytest.fixture(scope="session")
def convnet(sources):
    return models.convnet(sources / "convnet.mlpackage")


@pytest.fixture(scope="session")
def rows(sources):
    return models.write_rows(sources / "rows.jsonl", models.token_rows(40))


@pytest.fixture(scope="session")
def pixels(sources):
    return models.write_arrays(sources / "pixels.npz", (1, 3, 12, 12), name="pixels")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.mlpackage"
