"""Devices and Apple's runtime. The comparisons run only where the hardware is."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from run_packages import (
    build,
    classifier,
    ct,
    dense,
    encoder,
    half,
    language_model,
    mb,
    run_cli,
    write_lines,
)

from ckpt_run.running.devices import works
from coreml_run import InputError, Model, Package, PackageError, compare, load
from manifest_common import UsageError

KINDS = ["dense", "classifier", "encoder", "logits", "stateful", "swift-transformers"]
on_macos = pytest.mark.skipif(sys.platform != "darwin", reason="needs Apple's runtime")
on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_mps = pytest.mark.skipif(not works("mps"), reason="needs an MPS device")


def package_and_data(folder, kind):
    path = folder / "model.mlpackage"
    if kind == "dense":
        return dense(path), write_lines(folder / "x.jsonl", {"x": np.linspace(-1, 1, 32).tolist()})
    if kind == "classifier":
        Image.new("RGB", (8, 6), (90, 20, 40)).save(folder / "x.png")
        return classifier(path), folder / "x.png"
    package = encoder(path) if kind == "encoder" else language_model(path, kind)
    return package, write_lines(folder / "x.jsonl", {"input_ids": list(range(1, 8))})


@on_macos
@pytest.mark.parametrize("kind", KINDS)
def test_apples_runtime_agrees(tmp_path, kind):
    package, data = package_and_data(tmp_path, kind)
    options = {"backend": "coreml", "compute_units": "cpu-only", "min_cosine": 0.999}
    assert compare(package, data=data, **options).passed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=on_cuda), pytest.param("mps", marks=on_mps)]
)
def test_a_gpu_agrees(tmp_path, kind, device):
    package, data = package_and_data(tmp_path, kind)
    report = compare(package, data=data, device=device, min_cosine=0.999)
    assert report.passed and report.divergence is None


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--device", "tpu"], 2, "tpu is not a device"),
        (["--device", "cuda:99"], 1, "cuda:99 is not available"),
        (["--compute-units", "cpu-only"], 2, "needs --backend coreml"),
        (["--backend", "coreml", "--device", "mps"], 2, "--device is for the torch backend"),
        pytest.param(
            ["--backend", "coreml"],
            1,
            "needs macOS",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="this is macOS"),
        ),
    ],
)
def test_an_impossible_choice_is_refused(tmp_path, capsys, options, code, message):
    package, data = package_and_data(tmp_path, "dense")
    result = run_cli(capsys, "predict", package.path, "--data", data, *options)
    assert result[0] == code and message in result[2]


@pytest.fixture
def proxy(monkeypatch):
    """Replaces only the native bridge, so coremltools' own `MLModel` still checks our calls."""

    class Proxy:
        def __init__(self, path, units, function, *rest):
            self.model, Proxy.units = Model(path, function or None), units

        @staticmethod
        def maximum_supported_specification_version():
            return 10

        def newState(self):
            return self.model.make_state()

        def predict(self, data, state):
            arrays = [value for value in data.values() if isinstance(value, np.ndarray)]
            assert all(a.dtype in (np.int32, np.float32) and a.flags.c_contiguous for a in arrays)
            return self.model.predict(data, state)

    monkeypatch.setattr("coreml_run.engine.backends._ON_MACOS", True)
    monkeypatch.setattr(ct.models.model, "_MLModelProxy", Proxy)
    monkeypatch.setattr(ct.models.model, "_is_macos", lambda: True)
    monkeypatch.setattr(ct.models.model, "_macos_version", lambda: (15, 0))
    return Proxy


@pytest.mark.parametrize("kind", KINDS)
def test_calls_reach_the_bridge_in_the_form_it_takes(tmp_path, proxy, kind):
    package, data = package_and_data(tmp_path, kind)
    report = compare(
        package, data=data, backend="coreml", compute_units="cpu-and-ne", min_cosine=0.9999
    )
    assert report.passed and report.candidate.endswith("on Core ML")
    assert proxy.units == "CPU_AND_NE"


@pytest.mark.parametrize(
    ("kind", "units"),
    [("stateful", "CPU_AND_GPU"), ("swift-transformers", "CPU_AND_GPU"), ("encoder", "ALL")],
)
def test_the_default_units_keep_states_off_the_neural_engine(tmp_path, proxy, kind, units):
    load(package_and_data(tmp_path, kind)[0], backend="coreml")
    assert proxy.units == units


def test_an_input_outlives_its_call_and_its_model_and_is_used_again(tmp_path, proxy, monkeypatch):
    given, predict = [], proxy.predict

    def watching(self, data, state):
        given.append(weakref.ref(data["x"]))
        return predict(self, data, state)

    monkeypatch.setattr(proxy, "predict", watching)
    package = build(tmp_path / "model.mlpackage", lambda x: mb.abs(x=x, name="y"), half(1))
    model = load(package, backend="coreml")
    results = [model.predict({"x": np.float16([value])})["y"] for value in (-2, -3)]
    del model
    gc.collect()
    assert results == [2, 3] and given[0]() is given[1]() is not None


def test_fused_attention_is_kept_off_the_cpu_alone(tmp_path, proxy):
    def attend(x):
        return mb.scaled_dot_product_attention(query=x, key=x, value=x, name="y")

    package = build(tmp_path / "model.mlpackage", attend, half(1, 2, 4))
    with pytest.raises(UsageError, match=r"cpu-and-gpu, or .*--decompose-attention"):
        load(package, backend="coreml", compute_units="cpu-only")
    load(package, backend="coreml", compute_units="cpu-and-gpu")
    assert proxy.units == "CPU_AND_GPU"


def test_a_gpu_that_is_listed_but_cannot_allocate_is_not_available(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", refuse)
    assert not works("mps")


def test_a_specification_in_memory_needs_no_weights_folder(tmp_path, proxy):
    package = build(tmp_path / "model.mlpackage", lambda x: mb.abs(x=x, name="y"), half(1))
    assert load(Package.from_spec(package.spec), backend="coreml").predict({"x": [-2]})["y"] == 2


def test_a_package_that_apple_cannot_compile_is_an_error(tmp_path, proxy, monkeypatch):
    package, _ = package_and_data(tmp_path, "dense")
    with pytest.raises(InputError, match="shape"):
        load(package, backend="coreml").predict({"x": [1]})

    def refuse(*arguments):
        raise RuntimeError("Failed to build the model execution plan")

    monkeypatch.setattr(proxy, "__init__", refuse)
    with pytest.raises(PackageError, match=r"Core ML cannot load .*execution plan"):
        load(package, backend="coreml")
