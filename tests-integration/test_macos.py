"""Each kind of package that the tools write, on Apple's compiler and runtime."""

import sys

import numpy as np
import pytest
from shell import sh, sh_json

pytestmark = pytest.mark.skipif(sys.platform != "darwin", reason="Core ML runs only on macOS")

EXPORT = "coreml-export-llm export --context 64 --no-compile"
W8A8 = "coreml-w8a8 quantize -o out"
LLM_PACKAGES = {
    "stateful": f"{EXPORT} $M -o out",
    "swift-transformers": f"{EXPORT} $M --interface swift-transformers -o out",
    "logits": f"{EXPORT} $M --interface logits -o out",
    "int8": f"{EXPORT} $M --weights int8 -o out",
    "int4": f"{EXPORT} $M --weights int4 -o out",
    "hybrid": f"{EXPORT} $QWEN -o out",
    "hybrid-logits": f"{EXPORT} $QWEN --interface logits -o out",
    "int8-logits": f"{EXPORT} $M --interface logits --weights int8 -o out",
    "torchao-int4": f"torchao-ckpt quantize $M --type int4-weight-only -o q | {EXPORT} - -o out",
    "w8a8-logits": f"{EXPORT} $M --interface logits -o fp16 | {W8A8} - --calib calib.jsonl",
    "w8a8": f"{EXPORT} $M -o fp16 | {W8A8} - --calib calib.jsonl",
}
ENCODER_PACKAGES = {
    "float16": "cp -R fp16.mlpackage out.mlpackage",
    "w8a8": f"{W8A8}.mlpackage fp16.mlpackage --calib queries.jsonl",
}


def assert_backends_agree(package, data, folder):
    for backend in ("torch", "coreml"):
        sh(
            f"coreml-run predict {package} --data {data} --backend {backend} -o {backend}.npz",
            folder,
        )
    with np.load(folder / "torch.npz") as ours, np.load(folder / "coreml.npz") as apple:
        assert ours.files and ours.files == apple.files
        for name in ours.files:
            error = np.linalg.norm(ours[name] - apple[name]) / np.linalg.norm(ours[name])
            assert error < 0.05, name


@pytest.mark.parametrize("kind", LLM_PACKAGES)
def test_llm_bundles(kind, stocked):
    sh(LLM_PACKAGES[kind], stocked)
    assert_backends_agree("out", "calib.jsonl", stocked)
    sh("coreml-export-llm compile out && manifest-common verify out", stocked)
    assert len(list((stocked / "out").glob("*.mlmodelc/coremldata.bin"))) == 1
    generate = "coreml-export-llm generate out Hello --max-new-tokens 4 --backend coreml --json"
    assert sh_json(generate, stocked)["text"]


@pytest.mark.parametrize("interface", ["stateful", "swift-transformers", "logits"])
def test_prefill_and_decoding_on_apples_runtime(interface, world):
    manifest = sh_json(f"{EXPORT} $M --interface {interface} --backend coreml -o out", world)
    assert any(check["name"] == "kl" and check["passed"] for check in manifest["checks"])


@pytest.mark.parametrize("kind", ENCODER_PACKAGES)
def test_encoders(kind, stocked):
    sh(f"{ENCODER_PACKAGES[kind]}\nxcrun coremlc compile out.mlpackage .", stocked)
    assert (stocked / "out.mlmodelc/coremldata.bin").exists()
    assert_backends_agree("out.mlpackage", "queries.jsonl", stocked)
