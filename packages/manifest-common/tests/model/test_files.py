"""Which files are the model, and which go with it."""

import json

import pytest
from common_samples import write_weights
from tokenizers import Tokenizer, models

from ckpt_run.model.shards import copy_files
from manifest_common import ToolError, open_checkpoint
from manifest_common.disk.hashing import list_files
from manifest_common.model.layout import INDEX, is_checkpoint_folder


def configure(folder, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": "x"} | fields))


def add(folder, *names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def list_modules(folder, *paths):
    add(folder, "modules.json", text=json.dumps([{"type": "T", "path": path} for path in paths]))


def passed_on(folder):
    """The files of a checkpoint written from `folder`, as a tool writes one."""
    source, out = open_checkpoint(folder).source, folder.with_name("out")
    write_weights(out / "model.safetensors", "written")
    copy_files(source, source.side_files(), out)
    assert is_checkpoint_folder(out)
    assert sorted(
        path.relative_to(out).as_posix() for path in open_checkpoint(out).files
    ) == list_files(out)
    return set(list_files(out)) - {"config.json", "model.safetensors"}


@pytest.fixture
def model(tmp_path):
    write_weights(tmp_path / "model/model.safetensors", "a", "b", "c")
    configure(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "named", ["tuned.safetensors", "v2/w.safetensors", "t.safetensors.index.json"]
)
def test_the_config_may_name_the_weights(model, named):
    file = "tuned.safetensors" if named.endswith(".json") else named
    write_weights(model / file, "tuned")
    add(model, "t.safetensors.index.json", text=json.dumps({"weight_map": {"tuned": file}}))
    configure(model, transformers_weights=named)
    checkpoint = open_checkpoint(model)
    assert (list(checkpoint.tensors), checkpoint.config) == (["tuned"], {"model_type": "x"})
    assert not passed_on(model)
    assert list(open_checkpoint(model.with_name("out")).tensors) == ["written"]


@pytest.mark.parametrize("named", ["gone.safetensors", "adapter_model.bin", "../x.safetensors", 5])
def test_a_wrong_name_for_the_weights_is_refused(model, named):
    configure(model, transformers_weights=named)
    with pytest.raises(ToolError, match=r"transformers_weights|leads outside"):
        open_checkpoint(model)


def test_adapters_are_refused(model, tmp_path):
    alone = write_weights(tmp_path / "alone/adapter_model.safetensors", "q.lora_A.weight")
    unmerged = write_weights(tmp_path / "unmerged/model.safetensors", "q.lora_A.default.weight")
    configure(unmerged.parent)
    add(model, "adapter_config.json")
    for spec in (model, model / "model.safetensors", alone, alone.parent, unmerged.parent):
        with pytest.raises(ToolError, match=r"adapter.*merge"):
            open_checkpoint(spec)


def test_a_head_beside_pickled_weights_is_not_taken_for_the_model(model):
    (model / "model.safetensors").rename(model / "head.safetensors")
    add(model, "pytorch_model.bin")
    with pytest.raises(ToolError, match=r"pytorch_model\.bin"):
        open_checkpoint(model)


def test_every_file_of_every_module_is_passed_on(model):
    list_modules(model, "", "pooling", "./router/", "3_Normalize")
    kept = {"pooling/config.json", "router/query/dense/model.safetensors", "router/words.txt"}
    add(model, *kept, "router/query/dense/pytorch_model.bin", "runs/config.json")
    assert passed_on(model) == kept | {"modules.json"}


def test_heads_and_labels_are_passed_on_and_copies_of_the_model_are_not(model):
    heads = {"value.safetensors", "model_head.safetensors", "head/model.safetensors"}
    for name in heads:
        write_weights(model / name, "score")
    write_weights(model / "encoder_and_head.safetensors", "a", "b", "c", "score")
    write_weights(model / "backup.safetensors", "a", "b", "c")
    beside = {"value_config.json", "head/config.json", "labels.txt", "id2label.json", "probe.npz"}
    add(model, *beside, "value.pt", "train_labels.csv", "calib.npz", INDEX)
    add(model, "pytorch_model.bin", "consolidated.safetensors", "model-00001-of-00002.safetensors")
    add(model, "pytorch_model_fsdp.bin", "optimizer.bin", "rust_model.ot", "onnx/model.onnx")
    add(model, "training_args.bin", "optimizer.pt", "rng_state_0.pth", "step-9/model.safetensors")
    assert passed_on(model) == heads | beside | {"encoder_and_head.safetensors"}
    with pytest.raises(ToolError, match=r"encoder_and_head\.safetensors may hold a trained head"):
        open_checkpoint(model).require_no_extra_weights()


@pytest.mark.parametrize("name", ["dense/pytorch_model.bin", "model_head.pkl", "sparse_linear.pt"])
def test_a_pickled_part_is_refused_by_name(model, name):
    list_modules(model, "dense")
    add(model, name)
    with pytest.raises(ToolError, match=f"{name} may hold trained weights"):
        passed_on(model)
    assert not is_checkpoint_folder(model)


@pytest.mark.parametrize("path", ["../elsewhere", "/etc", 5])
def test_a_module_stays_inside_the_folder(model, path):
    list_modules(model, path)
    with pytest.raises(ToolError, match=r"leads outside|must list modules"):
        passed_on(model)


WORDS = [a + b for a in ('"', "\\", "],", '": 1,', "é") for b in ("", "x", '"', "\\", "{")]
TOKENIZERS = [
    models.BPE({w: i for i, w in enumerate([*WORDS, "x", "{"])}, [(w, "x") for w in WORDS[::5]]),
    models.Unigram([(word, -1e-7 * i) for i, word in enumerate(WORDS)]),
]


@pytest.mark.parametrize("kind", TOKENIZERS, ids=["bpe", "unigram"])
@pytest.mark.parametrize("pretty", [True, False])
def test_only_a_whole_tokenizer_is_passed_on(model, kind, pretty):
    whole = Tokenizer(kind).to_str(pretty).encode()
    (model / "tokenizer.json").write_bytes(whole)
    assert passed_on(model) == {"tokenizer.json"}
    for at in range(0, len(whole) - 8, 41):
        for damaged in (whole[:at], whole[:at] + bytes(8) + whole[at + 8 :]):
            (model / "tokenizer.json").write_bytes(damaged)
            with pytest.raises(ToolError, match=r"tokenizer\.json is cut short or damaged"):
                passed_on(model)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer.json", '{"error": "not found"}'),
        ("tokenizer_config.json", '{"eos_token": "<'),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n"),
        ("vocab.txt", ""),
        ("generation_config.json", "<html>"),
    ],
)
def test_another_damaged_side_file_is_named(model, name, text):
    add(model, name, text=text)
    with pytest.raises(ToolError, match=name):
        passed_on(model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"num_hidden_layers": 10**9},
            "num_hidden_layers in config.json is 1,000,000,000, over the limit",
        ),
        ({"text_config": {"n_layer": 1025}}, "n_layer in config.json is 1,025"),
        ({"vision_config": {"depths": [2, 10**6]}}, "depths in config.json"),
        ({"num_local_experts": 10**7}, "num_local_experts in config.json"),
        ({"num_labels": 10**9}, "num_labels in config.json"),
        ({"max_position_embeddings": 10**12}, "max_position_embeddings in config.json"),
        ({"vocab_size": 10**30}, "vocab_size in config.json"),
        ({"num_hidden_layers": -1}, "cannot be -1"),
        ({"architectures": 5}, "architectures in config.json must be a list"),
        ({"architectures": [5]}, "architectures in config.json must be a list"),
        (
            {"text_config": {"hidden_size": "64"}},
            "hidden_size in config.json must be a whole number",
        ),
        ({"quantization_config": []}, "quantization_config in config.json must be an object"),
    ],
)
def test_a_config_that_no_model_has(model, fields, message):
    configure(model, **fields)
    with pytest.raises(ToolError, match=message):
        open_checkpoint(model)


def test_large_real_sizes_and_other_libraries_configs_pass(model):
    configure(model, max_position_embeddings=10_485_760, hidden_size_per_layer=4096, head_dim=None)
    assert open_checkpoint(model).config["head_dim"] is None
    add(model, "config.json", text='{"num_layers": "auto"}')
    assert open_checkpoint(model).config == {"num_layers": "auto"}
