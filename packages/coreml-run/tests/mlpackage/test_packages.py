"""Opening packages: weight files as Apple writes them, and one clear error for each bad one."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from run_packages import WEIGHT, ct, dense, operations, run_cli

from coreml_run import Model, PackageError, inspect_package, open_package, read_bundle
from coreml_run.mlpackage.blobs import WeightFiles
from coreml_run.mlpackage.dtypes import DTYPES, decode
from coreml_run.mlpackage.layout import is_bundle_folder, is_package_folder
from manifest_common import ToolError

WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"
SPEC = "Data/com.apple.CoreML/model.mlmodel"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"


@pytest.fixture
def path(tmp_path):
    return dense(tmp_path / "model.mlpackage").path


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - {"bool", "string", "fp64", "int64"}))
def test_blobs_written_by_apple_read_back(tmp_path, dtype):
    from coremltools.libmilstoragepython import _BlobStorageWriter

    _, bits, holder, _ = DTYPES[dtype]
    low = 0 if dtype.startswith("u") else -(2 ** (min(bits, 12) - 1))
    values = np.random.default_rng(0).integers(low, low + 2 ** min(bits, 12), 101).astype(holder)
    writer = _BlobStorageWriter(str(tmp_path / "weight.bin"))
    write = getattr(writer, f"write_{dtype.replace('fp32', 'float')}_data")
    offset = write(values.view(np.uint16) if dtype == "fp16" else values)
    del writer, write
    nbytes = -(-101 * bits // 8)
    data = WeightFiles(tmp_path).blob("@model_path/weights/weight.bin", offset, dtype, nbytes)
    np.testing.assert_array_equal(decode(data, dtype, 101), values, strict=True)


def rewrite(change):
    def damage(path):
        spec = open_package(path).spec
        change(spec)
        (path / SPEC).write_bytes(spec.SerializeToString())

    return damage


def weight(spec):
    values = (op.attributes["val"] for op in operations(spec) if op.type == "const")
    return next(value for value in values if value.HasField("blobFileValue"))


def blob(**fields):
    return rewrite(
        lambda spec: weight(spec).blobFileValue.MergeFrom(
            type(weight(spec).blobFileValue)(**fields)
        )
    )


def cut(name, size):
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:size])


def link_out(path):
    outside = shutil.move(path / WEIGHTS, path.parent / "outside.bin")
    (path / WEIGHTS).symlink_to(outside)


def point_manifest_out(path):
    shutil.copy(path / SPEC, path.parent / "outside.mlmodel")
    entries = {"root": {"path": "../../outside.mlmodel"}}
    manifest = {"rootModelIdentifier": "root", "itemInfoEntries": entries}
    (path / "Manifest.json").write_text(json.dumps(manifest))


def enlarge(spec):
    weight(spec).type.tensorType.dimensions[0].constant.size = 2**50


DAMAGE = {
    "no weights": (lambda path: (path / WEIGHTS).unlink(), "weight.bin is missing"),
    "empty weights": (cut(WEIGHTS, 0), "truncated"),
    "weights cut in a blob": (cut(WEIGHTS, 1000), "truncated"),
    "weights cut at the end": (cut(WEIGHTS, -1), "truncated"),
    "other file": (lambda path: (path / WEIGHTS).write_bytes(b"x" * 9999), "not a Core ML weight"),
    "weights in LFS": (lambda path: (path / WEIGHTS).write_bytes(LFS), "git lfs pull"),
    "specification in LFS": (lambda path: (path / SPEC).write_bytes(LFS), "git lfs pull"),
    "offset past the end": (blob(offset=2**63), "blob offset .* is outside"),
    "offset inside a blob": (blob(offset=130), "no blob starts at offset 130"),
    "huge shape": (rewrite(enlarge), "declares .* but .* holds 2,048 bytes"),
    "relative path": (blob(fileName="@model_path/weights/../../../../outside.bin"), "leads out"),
    "absolute path": (blob(fileName="/outside.bin"), "leads out"),
    "link": (link_out, "leads out"),
    "manifest path": (point_manifest_out, "leads out"),
    "no manifest": (lambda path: (path / "Manifest.json").unlink(), "Manifest.json is missing"),
    "empty manifest": (lambda path: (path / "Manifest.json").write_text("{}"), "no root model"),
    "cut specification": (cut(SPEC, 300), "truncated or damaged"),
    "empty specification": (cut(SPEC, 0), "holds no model"),
    "neural network": (rewrite(lambda s: s.neuralNetwork.SetInParent()), "neural network format"),
    "pipeline": (rewrite(lambda s: s.pipeline.SetInParent()), "is a pipeline"),
    "other model": (rewrite(lambda s: s.glmRegressor.SetInParent()), "not an ML Program"),
    "compiled": (lambda path: (path / "coremldata.bin").touch(), "is a compiled model"),
    "old version": (rewrite(lambda s: setattr(s, "specificationVersion", 6)), "needs spec"),
    "missing op": (rewrite(lambda s: operations(s).pop(0)), "which nothing defines"),
    "missing input": (rewrite(lambda s: s.description.input.pop()), "description lists the inputs"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_package_gets_one_clear_error(path, capsys, kind):
    damage, message = DAMAGE[kind]
    damage(path)
    with pytest.raises(PackageError, match=message):
        open_package(path)
    code, out, err = run_cli(capsys, "inspect", path)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and path.name in err


def test_random_damage_to_the_specification_is_never_an_unexpected_error(path):
    original, generator, refused = (path / SPEC).read_bytes(), random.Random(0), 0
    for _ in range(600):
        damaged = bytearray(original)
        damaged[generator.randrange(len(damaged))] ^= 1 << generator.randrange(8)
        (path / SPEC).write_bytes(damaged)
        try:
            inspect_package(path)
            Model(path).predict({"x": np.ones((1, 32))})
        except ToolError:
            refused += 1
    assert refused > 300


def test_files_that_are_not_packages(tmp_path):
    (tmp_path / "model.mlmodelc").mkdir()
    (tmp_path / "bundle.zip").write_bytes(b"PK")
    (tmp_path / "empty").mkdir()
    network = ct.proto.Model_pb2.Model()
    network.neuralNetwork.SetInParent()
    (tmp_path / "old.mlmodel").write_bytes(network.SerializeToString())
    for name, message in {
        "model.mlmodelc": "compiled model",
        ".": "compiled model",
        "bundle.zip": "unzip",
        "empty": "neither an .mlpackage nor",
        "old.mlmodel": "neural network format",
        "absent": "does not exist",
    }.items():
        with pytest.raises(PackageError, match=message):
            open_package(tmp_path / name)


def test_an_adapter_is_sent_to_its_command(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ToolError, match="ckpt-run merge"):
        open_package(tmp_path)


def test_the_specification_inside_a_package_opens(path):
    assert inspect_package(path / SPEC).ops["linear"] == 2


def test_what_is_not_a_bundle_is_named(tmp_path, path):
    with pytest.raises(PackageError, match="is a package; give the bundle folder"):
        read_bundle(path)
    (tmp_path / "bundle.zip").write_bytes(b"PK")
    with pytest.raises(PackageError, match="unzip"):
        read_bundle(tmp_path / "bundle.zip")


def test_a_folder_with_anything_else_in_it_is_not_replaceable(tmp_path, path):
    assert is_package_folder(path) and not is_bundle_folder(tmp_path)
    (tmp_path / "metadata.json").write_text('{"bundle_name": "model"}')
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / "tokenizer.json").touch()
    assert is_bundle_folder(tmp_path)
    for folder in (path, tmp_path / "tokenizer"):
        (folder / "notes.txt").touch()
    assert not is_package_folder(path) and not is_bundle_folder(tmp_path)


def test_a_bundle_is_opened_through_its_metadata(tmp_path, path):
    assert open_package(tmp_path).path == path
    dense(tmp_path / "other.mlpackage")
    with pytest.raises(PackageError, match="several packages"):
        open_package(tmp_path)
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "metadata.json").write_text('{"bundle_name": "other"}')
    bundle = read_bundle(tmp_path)
    assert (bundle.package_path.name, bundle.tokenizer_dir.name) == ("other.mlpackage", "tokenizer")


def test_links_into_the_hub_cache_are_followed(tmp_path):
    repository = tmp_path / "models--someone--model"
    path = dense(repository / "snapshots" / "main" / "model.mlpackage").path
    (repository / "blobs").mkdir()
    for index, name in enumerate((WEIGHTS, SPEC, "Manifest.json")):
        (path / name).symlink_to(shutil.move(path / name, repository / "blobs" / str(index)))
    graph = open_package(path).function()
    stored = graph.constants[graph.producers["first"].input("weight")].array()
    np.testing.assert_array_equal(stored, WEIGHT)


def test_a_command_line_imports_coremltools_without_other_frameworks():
    script = """
import sys, coreml_run
from manifest_common.terminal import command
command.run(lambda **_: coreml_run.import_coremltools(), "tool", [])
print(sorted({"coremltools", "torch", "transformers"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['coremltools']\n", "")


def test_library_calls_load_frameworks_late_and_leave_the_converter_working(path):
    script = """
import sys, coreml_run
coreml_run.inspect_package(sys.argv[1]), coreml_run.Session, coreml_run.load, coreml_run.predict
assert not {"torch", "coremltools"} & set(sys.modules)
ct = coreml_run.import_coremltools()
assert isinstance(coreml_run.open_package(sys.argv[1]).spec, ct.proto.Model_pb2.Model)
print("imported", file=sys.stderr)
import torch
program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),)).run_decompositions({})
model = ct.convert(program, skip_model_load=True)
package = coreml_run.Package.from_spec(model.get_spec(), model.weights_dir)
print(*coreml_run.Model(package).predict({"input": [-1, 2]}).values())
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.stdout == "[0. 2.]\n", done.stderr
    assert done.stderr.startswith("imported")
