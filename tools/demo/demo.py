"""From Hub models to checked Core ML packages, with the commands that a user would type.

notes.txt and queries.csv beside this file are model-written. They keep the demo small; a real
calibration set is larger, and comes from the text that the model will see.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from manifest_common import open_checkpoint, read_manifest
from manifest_common.disk.sizes import format_size
from manifest_common.terminal.console import format_table

HERE = Path(__file__).resolve().parent
LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ASK = "'Why is the sky blue? Answer in one sentence.' --max-new-tokens 48"

SCRIPT = {
    "Export a chat model, and check the saved package against transformers": [
        f"coreml-export-llm export {LM} --context 512 -o fp16",
    ],
    "Answer a prompt from that package": [f"coreml-export-llm generate fp16 {ASK}"],
    "Make it smaller: prune, quantize to int4, export": [
        f"calib-data build notes.txt --tokenizer {LM} --pack --seq-len 128 --samples 24"
        " -o calib.jsonl \\\n    --holdout 4 --holdout-output eval.jsonl",
        f"ckpt-prune prune {LM} --drop 3 --calib calib.jsonl -o pruned \\\n"
        "  | torchao-ckpt quantize - --type int4-weight-only --group-size 32 --embeddings int8 \\\n"
        "      --calib calib.jsonl --eval eval.jsonl -o int4 \\\n"
        "  | coreml-export-llm export - --context 512 -o bundle --zip",
        f"coreml-export-llm generate bundle {ASK}",
        "manifest-common verify bundle",
    ],
    "Quantize an encoder's weights and activations to 8 bits": [
        f"coreml-w8a8 convert {ENCODER} --seq-len 64 -o fp16.mlpackage",
        f"calib-data build queries.csv --tokenizer {ENCODER} --stratify category --seq-len 64 \\\n"
        "  | coreml-w8a8 quantize fp16.mlpackage --calib - -o w8a8.mlpackage --max-bytes 25MiB \\\n"
        "      --report w8a8.html",
    ],
}
# For each model: an artifact, the step that made it, and what that step measured it against.
ARTIFACTS = {
    LM: [
        ("fp16", "export", "the source"),
        ("pruned", "prune 3 layers", "the source"),
        ("int4", "int4", "pruned"),
        ("bundle", "export", "int4"),
    ],
    ENCODER: [
        ("fp16.mlpackage", "convert", "the source"),
        ("w8a8.mlpackage", "W8A8", "fp16.mlpackage"),
    ],
}


def summary(folder: Path) -> str:
    rows: list[tuple[object, ...]] = []
    for model, artifacts in ARTIFACTS.items():
        size = sum(tensor.nbytes for tensor in open_checkpoint(model).tensors.values())
        rows.append((model.partition("/")[2], "source", format_size(size), None, None, None, None))
        for name, step, reference in artifacts:
            manifest = read_manifest(folder / name)
            fidelity = [manifest.results["fidelity"].get(key) for key in ("kl", "top1", "cosine")]
            rows.append(
                (f"  {name}", step, format_size(manifest.output.bytes), *fidelity, reference)
            )
    return format_table(rows, ("artifact", "step", "size", "KL", "top-1", "cosine", "against"))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder = HERE.parent.parent / "build/demo"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in ("notes.txt", "queries.csv"):
        shutil.copy(HERE / name, folder)
    start = time.monotonic()
    for title, commands in SCRIPT.items():
        print(f"\n## {title}")
        for command in commands:
            print(f"\n$ {command}", flush=True)
            if code := subprocess.call(["bash", "-o", "pipefail", "-c", command], cwd=folder):
                sys.exit(code)
    print(f"\n## Size and fidelity, from the manifests\n\n{summary(folder)}\n")
    print(f"Done in {time.monotonic() - start:.0f} s. Everything is in {folder}.")


if __name__ == "__main__":
    main()
