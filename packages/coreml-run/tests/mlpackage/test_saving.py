import subprocess
import sys

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.libmilstoragepython import _BlobStorageWriter
from run_saving import save_program

from coreml_run.mlpackage import saving
from coreml_run.mlpackage.dtypes import DTYPES

WEIGHT = np.arange(512, dtype=np.float32).reshape(32, 16)


def program():
    @mb.program(input_specs=[mb.TensorSpec((1, 16))], opset_version=ct.target.iOS17)
    def main(x):
        weight = mb.const(val=WEIGHT, name="weight")
        return mb.linear(x=x, weight=weight, bias=mb.const(val=WEIGHT[:, 0], name="b"), name="y")

    return main


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("count", [1, 13, 64, 1001])
def test_weight_file_equals_apples_bit_for_bit(tmp_path, count):
    rng = np.random.default_rng(0)
    apple = _BlobStorageWriter(str(tmp_path / "apple.bin"))
    ours = saving.WeightFile()
    for dtype, (_, bits, holder, code) in DTYPES.items():
        if code is None:
            continue
        low = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
        values = rng.integers(low, low + 2 ** min(bits, 10), count).astype(holder)
        write = getattr(apple, f"write_{dtype.replace('fp32', 'float')}_data")
        expected = write(values.view(np.uint16) if dtype == "fp16" else values)
        assert ours.defer(dtype, count, lambda v=values: np.array_split(v, 3)) == expected
    del apple, write
    ours.write(tmp_path / "ours.bin")
    written = (tmp_path / "ours.bin").read_bytes()
    assert written == (tmp_path / "apple.bin").read_bytes()
    assert len(written) == ours.size


def test_coremltools_reads_a_saved_program(tmp_path):
    save_program(program(), tmp_path / "m.mlpackage", {"key": "value"})
    model = ct.models.MLModel(str(tmp_path / "m.mlpackage"), skip_model_load=True)
    spec = model.get_spec()
    linear = load(spec, spec.specificationVersion, model.weights_dir).find_ops(op_type="linear")
    np.testing.assert_array_equal(linear[0].weight.val, WEIGHT)
    assert model.user_defined_metadata["key"] == "value"
    assert spec.specificationVersion == ct.target.iOS17


def test_a_package_has_no_date_or_random_id(tmp_path):
    for name, date in (("a", "2026-01-01"), ("b", "2026-01-02")):
        mb.name_count.clear()  # coremltools numbers new ops on from the last program
        dated = {"com.github.apple.coremltools.conversion_date": date}
        save_program(program(), tmp_path / f"{name}.mlpackage", dated)
    assert files(tmp_path / "a.mlpackage") == files(tmp_path / "b.mlpackage")


def test_map_order_is_the_same_in_another_process(tmp_path):
    metadata = {f"key{i}": "v" for i in range(40)}
    save_program(program(), tmp_path / "m.mlpackage", metadata)
    model = next(tmp_path.rglob("model.mlmodel"))
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, torchao=None)\n"
        "import coremltools as ct; from coreml_run.mlpackage.saving import serialize\n"
        "sys.stdout.buffer.write(serialize(ct.utils.load_spec(sys.argv[1])))"
    )
    other = subprocess.run([sys.executable, "-c", script, model], capture_output=True, check=True)
    assert other.stdout == model.read_bytes()


def test_a_blob_of_the_wrong_length_or_type_is_refused(tmp_path):
    for values, message in [(np.zeros(3, np.int8), "given 3"), (np.zeros(4), "not float64")]:
        weights = saving.WeightFile()
        weights.defer("int8", 4, lambda v=values: [v])
        with pytest.raises(ValueError, match=message):
            weights.write(tmp_path / "weight.bin")
