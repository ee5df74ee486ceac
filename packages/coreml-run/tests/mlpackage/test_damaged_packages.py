"""A damaged package gives a result or one of our errors, never another exception."""

import json
import shutil
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_fuzzing import JSON, SETTINGS, damaged
from run_packages import TABLE, build, ints, language_model, mb, types

from coreml_run import Package, inspect_package, load, open_package, row_slabs
from coreml_run.engine import planner
from coreml_run.mlpackage.apple import import_proto
from coreml_run.mlpackage.blobs import RECORD, WeightFiles
from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.parsing import parse_constant
from coreml_run.mlpackage.saving import WEIGHT_REFERENCE, WeightFile
from manifest_common import ToolError

DATA = "Data/com.apple.CoreML"


def compressed(input_ids):
    codes = (np.arange(TABLE.size).reshape(TABLE.shape) % 16).astype(types.np_uint4_dtype)
    table = mb.constexpr_blockwise_shift_scale(data=codes, scale=TABLE[:, :2].copy())
    head = mb.constexpr_lut_to_dense(indices=codes, lut=TABLE[:5, :16].reshape(5, 1, 16, 1))
    return mb.linear(x=mb.gather(x=table, indices=input_ids), weight=head, name="logits")


@pytest.fixture(scope="module", params=["stateful", "compressed"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "m.mlpackage"
    if request.param == "stateful":
        language_model(path, "stateful")
    else:
        build(path, compressed, ints(1, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "_LARGE", 500)
        patch.setattr(planner, "RESIDENT_BYTES", 0)
        yield path


@contextmanager
def holding(file, content):
    """Swap a file for another, without touching the pages that an open package has mapped."""
    kept = shutil.move(file, file.with_suffix(".kept"))
    file.write_bytes(content)
    try:
        yield
    finally:
        shutil.move(kept, file)


def use(source):
    """The logits of three tokens, or None for a refusal."""
    try:
        package = open_package(source)
        inspect_package(package)
        return list(row_slabs(load(package, stream=True), [1, 2, 3], steps=1))
    except ToolError:
        return None


def test_a_sound_package_is_used(path):
    assert sum(map(len, use(path))) == 3


@SETTINGS
@given(data=st.data())
@pytest.mark.parametrize("name", ["Manifest.json", f"{DATA}/model.mlmodel"])
def test_damaged_bytes(path, name, data):
    sound, expected = (path / name).read_bytes(), use(path)
    with holding(path / name, content := data.draw(damaged(sound))):
        found = use(path)
    # The manifest only says where the model is, so it cannot change a result.
    if content == sound or (found is not None and name == "Manifest.json"):
        np.testing.assert_equal(found, expected)


@SETTINGS
@given(root=JSON, entries=JSON | st.dictionaries(st.just("a"), JSON), name=JSON)
def test_any_json_in_the_manifest(path, root, entries, name):
    for manifest in (
        {"rootModelIdentifier": root, "itemInfoEntries": entries},
        {"rootModelIdentifier": "a", "itemInfoEntries": {"a": {"path": name}}},
    ):
        content = json.dumps(manifest).encode()
        with holding(path / "Manifest.json", content), pytest.raises(ToolError):
            open_package(path)


@SETTINGS
@given(
    record=st.dictionaries(st.sampled_from(["bundle_name", "tokenizer_dir", "pad_token_id"]), JSON)
)
def test_any_json_in_a_bundle(path, record):
    (path.parent / "metadata.json").write_text(json.dumps(record))
    found = use(path.parent)
    if found is not None or not record:
        np.testing.assert_equal(found, use(path))


@SETTINGS
@given(field=st.integers(0, 3), value=st.integers(0, 2**32 - 1) | st.integers(0, 9000))
def test_a_changed_blob_record_is_refused(path, field, value):
    file = path / DATA / "weights/weight.bin"
    content = bytearray(file.read_bytes())
    record = list(RECORD.unpack_from(content, 64))
    # Data may start anywhere that leaves room for it.
    valid = value == record[field] or (field == 3 and value + record[2] <= len(content))
    record[field] = value
    RECORD.pack_into(content, 64, *record)
    with holding(file, content):
        if valid:
            assert use(open_package(path)) is not None
        else:
            with pytest.raises(ToolError, match="from another model"):
                open_package(path)


def fields(message):
    """Every field that is set, with the message that holds it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type and field.message_type.GetOptions().map_entry:
            children = [value[key] for key in sorted(value) if not isinstance(value[key], str)]
        else:
            children = (list(value) if field.is_repeated else [value]) if field.message_type else []
        for child in children:
            yield from fields(child)


@SETTINGS
@given(data=st.data())
def test_a_changed_field_of_the_specification(path, data):
    package = open_package(path)
    found = list(fields(package.spec))
    words = sorted({v for m, f in found if isinstance(v := getattr(m, f.name), str)})
    message, field = found[data.draw(st.integers(0, len(found) - 1))]
    old = getattr(message, field.name)
    message.ClearField(field.name)
    new = {int: st.integers(-2, 70), str: st.sampled_from(words), bytes: st.binary(max_size=8)}
    with suppress(ValueError):  # outside the field's range
        if type(old) in new:
            setattr(message, field.name, data.draw(new[type(old)]))
        elif field.is_repeated and field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_INT64):
            getattr(message, field.name).extend(data.draw(st.lists(new[int], max_size=4)))
    with suppress(ToolError):
        use(Package.from_spec(package.spec, package.weights_dir))


@SETTINGS
@given(
    dtype=st.sampled_from([name for name, row in DTYPES.items() if row.code]),
    ends=st.lists(st.integers(0, 37), min_size=2, max_size=2).map(sorted),
)
def test_any_part_of_a_blob_reads_back(tmp_path_factory, dtype, ends):

    bits, folder = min(DTYPES[dtype].bits, 7), tmp_path_factory.getbasetemp()
    values = np.arange(37) * 5 % 2**bits - 2 ** (bits - 1) * dtype.startswith("int")
    file, value = WeightFile(), import_proto().MIL_pb2.Value()
    value.blobFileValue.offset = file.add(values.astype(DTYPES[dtype].numpy), dtype)
    value.blobFileValue.fileName = WEIGHT_REFERENCE
    value.type.tensorType.dataType = DTYPES[dtype].proto
    value.type.tensorType.dimensions.add().constant.size = 37
    file.write(folder / "weight.bin")
    with parse_constant(value, WeightFiles(folder)).elements(*ends) as part:
        assert part.tolist() == values[slice(*ends)].tolist()
