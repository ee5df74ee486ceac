"""Whole guides, timed against the same commands on an earlier release's code.

Both sides use the libraries that are installed, and start with an empty cache of states.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import ENCODER, LM, Bench, measure
from results import Result, ratio

from ckpt_run.model.opening import open_model

RELEASE = "2b28b18"
ROOT = Path(__file__).resolve().parents[2]


def release_tree(bench: Bench) -> Path:
    tree = bench.work / RELEASE
    if not tree.exists():
        archive = bench.work / f"{RELEASE}.tar"
        subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "-o", archive], check=True)
        shutil.unpack_archive(archive, tree)
    return tree


def seconds(bench: Bench, tree: Path, script: str) -> float:
    """Of a shell script that runs the tools of `tree`, in a folder with banking77."""
    sources = os.pathsep.join(map(str, tree.glob("packages/*/src")))
    with tempfile.TemporaryDirectory(dir=bench.work) as folder:
        for split in ("train", "test"):
            shutil.copyfile(bench.file(f"banking77-{split}.csv"), Path(folder, f"{split}.csv"))
        settings = f"PYTHONPATH={sources}", f"COREFIT_CACHE={folder}/cache"
        shell = "bash", "-eo", "pipefail", "-c", f'cd "$0"\n{script}', folder
        return measure(["env", *settings, *shell]).seconds


def against_release(
    bench: Bench, name: str, script: str, models: list[str], limit: float
) -> Result:
    for model in models:
        open_model(model)  # or the first side would pay for the download
    before, now = (seconds(bench, tree, script) for tree in (release_tree(bench), ROOT))
    return ratio(name, now, before, "s", limit)


def encoder_guide(bench: Bench) -> Iterator[Result]:
    guide = (release_tree(bench) / "docs/guides/encoder.md").read_text("utf-8")
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", guide))
    name = f"Time of the encoder guide at {RELEASE}, over that release's"
    yield against_release(bench, name, script, re.findall(r"(?m)^\w=(.*)", script), 0.5)


def demo(bench: Bench) -> Iterator[Result]:
    script = shlex.join([sys.executable, str(release_tree(bench) / "tools/demo/demo.py")])
    yield against_release(bench, "Of its demo", script, [LM, ENCODER], 0.7)
