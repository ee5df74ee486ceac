"""A stand-in for Xcode's compiler."""

import sys

XCRUN = """#!{python}
import pathlib, sys
if sys.argv[1:3] == ["coremlc", "compile"]:
    package, folder = map(pathlib.Path, sys.argv[3:])
    compiled = folder / (package.stem + ".mlmodelc")
    compiled.mkdir()
    (compiled / "coremldata.bin").write_bytes((package / "Manifest.json").read_bytes())
    sys.exit({failure!r})
"""


def install_xcrun(tmp_path, failure=None):
    """A stand-in with coremlc's command line."""
    (tmp_path / "bin").mkdir(exist_ok=True)
    (tmp_path / "bin/xcrun").write_text(XCRUN.format(python=sys.executable, failure=failure))
    (tmp_path / "bin/xcrun").chmod(0o755)
