import json

import pytest
from common_samples import write_weights

from manifest_common import Output, ToolError, UsageError, open_checkpoint
from manifest_common.disk.hashing import hash_path
from manifest_common.model.layout import INDEX, is_checkpoint_folder
from manifest_common.model.source import is_hub_id

ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "model"
    write_weights(folder / ONE, "a", "b")
    write_weights(folder / TWO, "c")
    write_index(folder, {"a": ONE, "b": ONE, "c": TWO})
    (folder / "config.json").write_text('{"model_type": "x"}')
    return folder


def test_a_sharded_folder(sharded):
    checkpoint = open_checkpoint(sharded)
    assert {n: t.file.name for n, t in checkpoint.tensors.items()} == {"a": ONE, "b": ONE, "c": TWO}
    assert checkpoint.config == {"model_type": "x"}
    assert checkpoint.describe().sha256 == hash_path(sharded).sha256


def test_naming_the_weight_file_keeps_the_lineage(tmp_path):
    with Output(tmp_path / "m", "checkpoint", folder=is_checkpoint_folder) as out:
        write_weights(out.staging / "model.safetensors", "a")
        (out.staging / "config.json").write_text("{}")
        manifest = out.publish("manifest-common")
    assert open_checkpoint(tmp_path / "m/model.safetensors").describe().manifest == manifest


@pytest.mark.parametrize("name", ["x.safetensors", "model.safetensors-00001-of-00001.safetensors"])
def test_one_file_of_any_name(tmp_path, name):
    file = write_weights(tmp_path / name, "a")
    for spec in (file, tmp_path):
        checkpoint = open_checkpoint(spec)
        assert (list(checkpoint.tensors), checkpoint.config) == (["a"], None)
    with pytest.raises(ToolError, match=r"no config\.json"):
        checkpoint.require_config()


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"a": ONE, "b": ONE, "c": "gone.safetensors"}, "shard gone.safetensors is missing"),
        ({"a": ONE, "b": ONE, "c": TWO, "d": TWO}, "puts d in"),
        ({"a": ONE, "c": TWO}, "holds b, which the index does not list"),
        ({"a": "../outside.safetensors"}, "leads outside"),
        ({"a": "/outside.safetensors"}, "leads outside"),
        ({"a": 1}, "weight_map"),
    ],
)
def test_a_wrong_index(sharded, places, message):
    write_index(sharded, places)
    with pytest.raises(ToolError, match=message):
        open_checkpoint(sharded)


def test_a_shard_is_never_taken_for_the_model(sharded):
    with pytest.raises(ToolError, match="one of 2 shards"):
        open_checkpoint(sharded / ONE)
    (sharded / INDEX).unlink()
    (sharded / TWO).unlink()
    with pytest.raises(ToolError, match="one of 2 shards"):
        open_checkpoint(sharded)


def test_pickles_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ToolError, match="pickled"):
        open_checkpoint(tmp_path)


def test_links_lead_only_into_the_hub_cache(sharded, tmp_path):
    blob = write_weights(tmp_path / "hub/models--a--b/blobs/0f", "c")
    (sharded / TWO).unlink()
    (sharded / TWO).symlink_to(blob)
    assert len(open_checkpoint(sharded).tensors) == 3
    (tmp_path / "private").write_text("{}")
    (sharded / "tokenizer.json").symlink_to(tmp_path / "private")
    with pytest.raises(ToolError, match="leads outside"):
        open_checkpoint(sharded).describe()


def test_only_a_plain_checkpoint_is_replaceable(sharded):
    assert is_checkpoint_folder(sharded)
    (sharded / "README.md").touch()
    assert not is_checkpoint_folder(sharded)


def test_telling_hub_ids_from_paths(sharded, monkeypatch):
    monkeypatch.chdir(sharded.parent)
    assert is_hub_id("org/name-0.8B") and is_hub_id("gpt2")
    assert not any(map(is_hub_id, ["model", "./x", "/x", "a/b/c", "x.safetensors", "-"]))
    with pytest.raises(ToolError, match=r"\./typo does not exist"):
        open_checkpoint("./typo")
    with pytest.raises(UsageError, match="--revision"):
        open_checkpoint("model", "main")


@pytest.mark.hub
def test_a_hub_model():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert sum(tensor.numel for tensor in checkpoint.tensors.values()) == 134_515_008
    assert len(checkpoint.source.revision) == 40
