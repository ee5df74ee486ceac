"""Each kind of package that the tools write, on Apple's compiler and runtime."""

import sys
import time
from collections import Counter

import numpy as np
import pytest
from export_client import Client
from shell import sh, sh_json

import coreml_run

pytestmark = pytest.mark.skipif(sys.platform != "darwin", reason="Core ML runs only on macOS")

EXPORT = "coreml-export-llm export --context 64 --no-compile"
W8A8 = "coreml-w8a8 quantize -o out"
PALETTE = "torchao-ckpt quantize $M --type palette --bits 6 --samples 8 -o q"
BLOCKWISE = "torchao-ckpt quantize $M --type blockwise --bits 4 --samples 8 -o q"
COARSE = "torchao-ckpt quantize $M --type int8-coarse --max-download 90MB --samples 8 -o q"
ANEMLL = f"{EXPORT} --interface anemll --chunks 2"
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
    "last-logits": f"{EXPORT} $M --logits last -o out",
    "palette": f"{PALETTE} | {EXPORT} - -o out",
    "blockwise": f"{BLOCKWISE} | {EXPORT} - -o out",
    "int8-coarse": f"{COARSE} | {EXPORT} - -o out",
    "int8-coarse-logits": f"{COARSE} | {EXPORT} - --interface logits -o out",
    "anemll": f"{ANEMLL} $M -o out",
    "anemll-int8": f"{ANEMLL} $M --weights int8 -o out",
    "anemll-palette": f"{PALETTE} --target neural-engine | {ANEMLL} - -o out",
    # Four bits beside a state are reported to crash: apple/coremltools#2716.
    "anemll-palette-4": f"{PALETTE.replace('--bits 6', '--bits 4')} --target neural-engine"
    f" | {ANEMLL} - -o out",
    "w8a8-logits": f"{EXPORT} $M --interface logits -o fp16 | {W8A8} - --calib calib.jsonl",
    "w8a8": f"{EXPORT} $M -o fp16 | {W8A8} - --calib calib.jsonl",
}
ENCODER_PACKAGES = {
    "float16": "cp -R fp16.mlpackage out.mlpackage",
    "w8a8": f"{W8A8}.mlpackage fp16.mlpackage --calib queries.jsonl",
    "lengths": "coreml-w8a8 convert $ENCODER --seq-len 16,32,64 -o half.mlpackage"
    f" | {W8A8}.mlpackage - --calib queries.jsonl",
}
ENCODER_BUNDLE = "coreml-w8a8 convert $ENCODER --seq-len 16,32,64"
ENCODER_BUNDLES = {
    "float16": f"{ENCODER_BUNDLE} -o out",
    "w8a8": f"{ENCODER_BUNDLE} -o fp16 | {W8A8} - --calib queries.jsonl",
}
# Tiny models are not worth a GPU's or the engine's while, so speed is taken on the real one.
FITTED = "torchao-ckpt quantize $M -o q --type {} | coreml-export-llm export -"
ANYWHERE = {
    "float16": "coreml-export-llm export $M",
    "int8": "coreml-export-llm export $M --weights int8",
    "int8-coarse": FITTED.format("int8-coarse --max-download 73MB"),
}
OFF_THE_ENGINE = ANYWHERE | {
    "int4": "coreml-export-llm export $M --weights int4 --samples 72",
    "blockwise": FITTED.format("blockwise --max-bytes 95MB"),
    "palette": FITTED.format("palette --max-bytes 95MB"),
}
ON_THE_ENGINE = ANYWHERE | {
    f"palette-{bits}": FITTED.format(f"palette --target neural-engine --bits {bits}")
    for bits in (4, 6)
}
TIMED = {
    "cpu-and-gpu": (OFF_THE_ENGINE, "--context 512"),
    "cpu-only": (OFF_THE_ENGINE, "--context 512 --decompose-attention"),
    "cpu-and-ne": (ON_THE_ENGINE, "--interface anemll"),
}


def assert_close(ours, apple, name):
    assert np.linalg.norm(ours - apple) < 0.05 * np.linalg.norm(ours), name


def assert_backends_agree(package, data, folder):
    for backend in ("torch", "coreml"):
        sh(
            f"coreml-run predict {package} --data {data} --backend {backend} -o {backend}.npz",
            folder,
        )
    with np.load(folder / "torch.npz") as ours, np.load(folder / "coreml.npz") as apple:
        assert ours.files and ours.files == apple.files
        for name in ours.files:
            assert_close(ours[name], apple[name], name)


@pytest.mark.parametrize("kind", LLM_PACKAGES)
def test_llm_bundles(kind, stocked):
    sh(LLM_PACKAGES[kind], stocked)
    assert_backends_agree("out", "calib.jsonl", stocked)
    sh("coreml-export-llm compile out && manifest-common verify out", stocked)
    packages = list((stocked / "out").glob("*.mlpackage"))
    assert packages and all(
        (p.with_suffix(".mlmodelc") / "coremldata.bin").exists() for p in packages
    )
    generate = "coreml-export-llm generate out Hello --max-new-tokens 4 --backend coreml --json"
    assert sh_json(generate, stocked)["text"]


@pytest.mark.parametrize("interface", ["stateful", "swift-transformers", "logits", "anemll"])
def test_prefill_and_decoding_on_apples_runtime(interface, world):
    manifest = sh_json(f"{EXPORT} $M --interface {interface} --backend coreml -o out", world)
    assert any(check["name"] == "kl" and check["passed"] for check in manifest["checks"])


class Compiled:
    """A part as ANEMLL's Python loads it, with the undeclared input that it sends to `infer`."""

    def __init__(self, package, function=None):
        ct = coreml_run.import_coremltools()
        self.extra = (
            {"update_mask": np.zeros((1, 1, 128, 1), np.float16)} if function == "infer" else {}
        )
        path = str(package.with_suffix(".mlmodelc"))
        self.model = ct.models.CompiledMLModel(
            path, ct.ComputeUnit.CPU_AND_NE, function_name=function
        )
        self.make_state = self.model.make_state

    def predict(self, inputs, state=None):
        return self.model.predict(inputs | self.extra, state)


def test_compiled_parts_serve_a_client(world):
    """With Swift's habits: unset padding, and a mask that opens one position too many."""
    sh("coreml-export-llm export $M --interface anemll --context 128 --chunks 2 -o out", world)
    ours, apple = Client(world / "out"), Client(world / "out", 2**31 - 1, 1, load=Compiled)
    for length, prompt in ((74, 70), (66, 64), (5, 3)):
        ids = list(range(length, 2 * length))
        assert_close(ours.logits(ids, prompt), apple.logits(ids, prompt), f"{prompt} tokens")


@pytest.mark.parametrize("kind", ENCODER_PACKAGES)
def test_encoders(kind, stocked):
    sh(f"{ENCODER_PACKAGES[kind]}\nxcrun coremlc compile out.mlpackage .", stocked)
    assert (stocked / "out.mlmodelc/coremldata.bin").exists()
    assert_backends_agree("out.mlpackage", "queries.jsonl", stocked)


@pytest.mark.parametrize("kind", ENCODER_BUNDLES)
def test_encoder_bundles_of_several_lengths(kind, stocked):
    sh(f"{ENCODER_BUNDLES[kind]}\nxcrun coremlc compile out/*.mlpackage .", stocked)
    assert list(stocked.glob("*.mlmodelc/coremldata.bin"))
    assert_backends_agree("out", "queries.jsonl", stocked)


def placement(compiled, units):
    """How many ops Core ML plans for each device. It plans only a package's default function."""
    ct = coreml_run.import_coremltools()
    from coremltools.models.compute_plan import MLComputePlan

    allowed = ct.ComputeUnit[units.upper().replace("-", "_")]
    plan = MLComputePlan.load_from_path(str(compiled), compute_units=allowed)
    functions = plan.model_structure.program.functions.values()
    ops = (op for function in functions for op in function.block.operations)
    usages = filter(None, map(plan.get_compute_device_usage_for_mlprogram_operation, ops))
    names = (type(usage.preferred_compute_device).__name__ for usage in usages)
    return Counter(name.removeprefix("ML").removesuffix("ComputeDevice") for name in names)


def tokens_per_second(bundle, units):
    """For a prompt of 256 tokens, and for 64 steps after it. The first round warms up."""
    session = coreml_run.Session(coreml_run.load(bundle, backend="coreml", compute_units=units))
    for _ in range(2):
        session.rewind(0)
        start = time.perf_counter()
        session.slabs(range(100, 356))  # unread, so anemll's head does not run
        middle = time.perf_counter()
        for token in range(400, 464):
            session.feed([token])
        end = time.perf_counter()
    return 256 / (middle - start), 64 / (end - middle)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("units", "weights"), [(units, name) for units, (made, _) in TIMED.items() for name in made]
)
def test_placement_and_speed_are_printed(units, weights, tmp_path, capsys):
    """The export's own check runs on the device too. A virtual Mac has no engine, and shows CPU."""
    made, flags = TIMED[units]
    script = f"{made[weights]} {flags} --backend coreml --compute-units {units} -o out"
    assert sh_json(script, tmp_path, HF_HUB_OFFLINE=0)["results"]["compiled"]
    plans = {part.stem: placement(part, units) for part in sorted(tmp_path.glob("out/*.mlmodelc"))}
    prefill, decoding = tokens_per_second(tmp_path / "out", units)
    with capsys.disabled():
        print(f"\n{weights} on {units}, from Python, in tokens a second:")
        print(f"  prefill {prefill:.0f}, decoding {decoding:.1f}")
        for name, devices in plans.items():
            print(f"  {name}: {', '.join(f'{n} ops on {d}' for d, n in devices.most_common())}")
    assert len(plans) == (3 if "anemll" in flags else 1) and all(plans.values())
