"""From Hub models to checked Core ML packages, with the commands that a user would type.

queries.csv beside this file is model-written. It keeps the demo small; a real calibration set is
larger, and comes from the text that the model will see.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from manifest_common.disk.sizes import format_size
from manifest_common.terminal.console import format_total

HERE = Path(__file__).resolve().parent
LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

SCRIPT = {
    "A chat model in 95 MB, with no data": [
        f"torchao-ckpt quantize {LM} --type blockwise --max-bytes 95MB -o small \\\n"
        "  | coreml-export-llm export - -o bundle",
        "echo 'Why is the sky blue? Answer in one sentence.' | coreml-export-llm chat bundle",
    ],
    "An encoder with 8-bit weights and activations": [
        f"coreml-w8a8 convert {ENCODER} --seq-len 64 --target neural-engine -o float",
        f"calib-data build queries.csv --tokenizer {ENCODER} --stratify category --seq-len 64 \\\n"
        "  | coreml-w8a8 quantize float --calib - -o encoder --max-bytes 25MiB --report w8a8.html",
    ],
}


def summary(printed: str) -> str:
    """A manifest in two lines: the artifact and its total."""
    report = json.loads(printed)
    output = report["output"]
    total = format_total(report["results"]["total"])
    return f"{Path(output['path']).name}, {format_size(output['bytes'])}\ntotal: {total}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder = HERE.parent.parent / "build/demo"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copy(HERE / "queries.csv", folder)
    start = time.monotonic()
    for title, commands in SCRIPT.items():
        print(f"\n## {title}")
        for command in commands:
            print(f"\n$ {command}", flush=True)
            shell = ["bash", "-o", "pipefail", "-c", command]
            done = subprocess.run(shell, cwd=folder, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(done.returncode)
            print(done.stdout.strip() if " chat " in command else summary(done.stdout))
    print(f"\nDone in {time.monotonic() - start:.0f} s. Everything is in {folder}.")


if __name__ == "__main__":
    main()
