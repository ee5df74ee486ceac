"""`merge` against peft: the adapted model as it runs, and `merge_and_unload`."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
import transformers
from ckpt_models import VOCAB, save_tiny, save_tokenizer, tiny, token_ids
from safetensors.torch import load_file, save_file

from ckpt_run import cli, merge
from ckpt_run.measuring.lineage import open_original
from ckpt_run.merging import command, peft_format
from ckpt_run.running import tensor_files
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError, open_checkpoint
from manifest_common.disk.hashing import list_files
from manifest_common.model import hub
from manifest_common.model.source import locate_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ALL = {"target_modules": "all-linear"}
TABLE = {"target_modules": ["embed_tokens", "q_proj"]}
BOTH = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
QUERY = {"target_modules": ["q_proj"]}
CAUSAL = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(tensor_files, "_SLAB_BYTES", 5000)


def train(folder, family="llama", auto=CAUSAL, grow=0, size=0.05, load=None, **lora):
    """A base in `folder/base`, and in `folder/adapter` an adapter with random trained values."""
    if not (folder / "base").exists():
        save_tokenizer(save_tiny(folder / "base", family, torch.float32))
    model = auto.from_pretrained(folder / "base", dtype=torch.float32, **load or {})
    if grow:
        model.resize_token_embeddings(VOCAB + grow, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | lora))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder / "adapter")
    return model.eval()


def merged_like(model, folder, auto=CAUSAL, ids=None):
    """Merge, and require the outputs that the adapter gives when peft runs it."""
    manifest = merge(folder / "adapter", folder / "out")
    loaded, report = auto.from_pretrained(folder / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    ids = token_ids() if ids is None else ids
    with torch.no_grad():
        torch.testing.assert_close(loaded(ids)[0], model(ids)[0], atol=2e-4, rtol=1e-4)
    return manifest, loaded


def edit_settings(folder, **changes):
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", ALL),
        ("llama", ALL | {"use_rslora": True}),
        ("llama", ALL | {"use_dora": True, "use_rslora": True}),
        (
            "llama",
            ALL
            | {
                "rank_pattern": {"v_proj": 2, "^model.layers.1.mlp.up_proj": 6},
                "alpha_pattern": {r"layers\.0\..*_proj": 3, "proj": 99},
            },
        ),
        ("llama", QUERY | {"modules_to_save": ["norm", "layers.1.mlp"]}),
        ("llama", QUERY | {"trainable_token_indices": [70, 3, 40]}),
        ("qwen2", BOTH),
        ("qwen2", BOTH | {"use_dora": True}),
        ("qwen2", QUERY | {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", QUERY | {"bias": "all"}),
        ("qwen2", QUERY | {"lora_bias": True}),
        ("qwen2", QUERY | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 8]}}),
        ("gpt2", ALL),
        ("gpt2", ALL | {"use_dora": True}),
        ("gpt-neox", ALL),
        ("mixtral", QUERY),
    ],
)
def test_the_weights_are_those_of_pefts_merge(tmp_path, family, lora):
    model = train(tmp_path, family, task_type="CAUSAL_LM", **lora)
    manifest, loaded = merged_like(model, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.merge_and_unload().state_dict())
    assert not manifest.results["untied_head"]
    assert open_checkpoint(tmp_path / "out").tensors.keys() == (
        open_checkpoint(tmp_path / "base").tensors.keys()
    )


@pytest.mark.parametrize("grow", [0, 5])
@pytest.mark.parametrize(
    ("lora", "untied"),
    [
        (QUERY, False),
        (TABLE, True),
        (BOTH, True),
        ({"target_modules": ["lm_head"]}, True),
        (TABLE | {"ensure_weight_tying": True}, False),
        (QUERY | {"modules_to_save": ["embed_tokens"]}, True),
        (QUERY | {"modules_to_save": ["lm_head"]}, True),
        (QUERY | {"modules_to_save": ["embed_tokens", "lm_head"]}, True),
        (QUERY | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
        (QUERY | {"trainable_token_indices": [90, 95]}, False),
    ],
)
def test_a_tied_head_gets_the_values_that_it_had_in_training(tmp_path, lora, untied, grow):
    model = train(tmp_path, grow=grow, **lora)
    ids = torch.arange(VOCAB + grow - 40, VOCAB + grow)[None]
    manifest, loaded = merged_like(model, tmp_path, ids=ids)
    assert manifest.results["untied_head"] == untied != loaded.config.tie_word_embeddings
    assert loaded.config.vocab_size == VOCAB + grow


def test_a_scaled_table(tmp_path):
    merged_like(train(tmp_path, "gemma3", **TABLE), tmp_path)


@pytest.mark.parametrize("auto", [CAUSAL, transformers.AutoModelForImageTextToText])
def test_a_multimodal_base_takes_an_adapter_of_the_whole_or_of_the_text_model(tmp_path, auto):
    model = train(tmp_path, "qwen3.5-multimodal", auto, grow=3, target_modules=["up_proj"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    merged_like(model, tmp_path, auto)


@pytest.mark.parametrize(
    ("family", "auto", "task"),
    [
        ("bert", transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
        ("bert", transformers.AutoModelForTokenClassification, "TOKEN_CLS"),
        ("qwen2", transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
        ("bert", transformers.AutoModel, "FEATURE_EXTRACTION"),
    ],
)
def test_a_new_head_makes_a_classifier(tmp_path, family, auto, task):
    labels = {"id2label": dict(enumerate("abc"))}
    targets = ["query", "q_proj"]
    model = train(tmp_path, family, auto, load=labels, task_type=task, target_modules=targets)
    if family == "bert":
        model.config.save_pretrained(tmp_path / "adapter")
    _, loaded = merged_like(model, tmp_path, auto)
    assert loaded.config.architectures == [type(model.get_base_model()).__name__]
    if task != "FEATURE_EXTRACTION":
        assert loaded.config.id2label[2] == ("c" if family == "bert" else "LABEL_2")
    assert "lm_head.weight" not in open_checkpoint(tmp_path / "out").tensors


def save_masked_lm(folder):
    transformers.BertForMaskedLM(tiny("bert").config).save_pretrained(folder / "base")


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_embedder_loses_the_head_of_its_pretrained_base(tmp_path, family):
    if family == "bert":  # which has no pooler either
        save_masked_lm(tmp_path)
    auto = transformers.AutoModel
    model = train(tmp_path, family, auto, task_type="FEATURE_EXTRACTION", **ALL)
    merge(tmp_path / "adapter", tmp_path / "out")
    loaded, report = auto.from_pretrained(tmp_path / "out", output_loading_info=True)
    torch.testing.assert_close(loaded(token_ids())[0], model(token_ids())[0], atol=2e-4, rtol=1e-4)
    assert loaded.config.architectures == [type(loaded).__name__] and not report["unexpected_keys"]


def test_features_of_a_model_that_kept_its_head(tmp_path):
    model = train(tmp_path, "qwen3", task_type="FEATURE_EXTRACTION", **QUERY)
    assert merged_like(model, tmp_path)[1].config.architectures == ["Qwen3ForCausalLM"]


def test_a_new_pooler_must_have_been_saved(tmp_path):
    save_masked_lm(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    lora = {"auto": auto, "task_type": "SEQ_CLS", "target_modules": ["query"]}
    train(tmp_path, **lora)
    with pytest.raises(ToolError, match=r"holds bert.pooler.dense.weight.*`modules_to_save`"):
        merge(tmp_path / "adapter", tmp_path / "out")
    merged_like(train(tmp_path, modules_to_save=["pooler"], **lora), tmp_path, auto)


def test_question_answering(tmp_path):
    save_masked_lm(tmp_path)
    auto = transformers.AutoModelForQuestionAnswering
    model = train(tmp_path, auto=auto, task_type="QUESTION_ANS", target_modules=["query"])
    merged_like(model, tmp_path, auto)


@pytest.mark.parametrize(("size", "dtype"), [(0.05, torch.bfloat16), (0.00005, torch.float32)])
def test_an_update_that_the_bases_type_would_round_away_is_kept(tmp_path, size, dtype):
    save_tiny(tmp_path / "base")
    model = train(tmp_path, size=size, **QUERY)
    merge(tmp_path / "adapter", tmp_path / "out")
    loaded, name = (
        CAUSAL.from_pretrained(tmp_path / "out"),
        "model.layers.0.self_attn.q_proj.weight",
    )
    assert loaded.dtype == dtype
    wanted = model.merge_and_unload().state_dict()[name]
    torch.testing.assert_close(loaded.state_dict()[name], wanted.to(dtype))
    forced = merge(tmp_path / "adapter", tmp_path / "half", dtype="bfloat16").results
    assert (forced["update_kept"] < 0.9) == (dtype == torch.float32)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder, **QUERY)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def test_the_merged_model_is_an_original(folder, capsys):
    assert cli.main(["merge", str(folder / "adapter"), "-o", str(folder / "out")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [item["role"] for item in printed["inputs"]] == ["base", "adapter"]
    assert printed["results"]["changed_tensors"] == 2
    made = open_checkpoint(folder / "out").describe()
    assert open_original(made, None).source.folder == folder / "out"


def test_the_adapters_tokenizer_replaces_the_bases_and_both_licences_stay(folder):
    (folder / "base/chat_template.jinja").write_text("the base's")
    (folder / "base/LICENSE").write_text("one")
    (folder / "adapter/LICENSE").write_text("two")
    save_tokenizer(folder / "adapter", "the adapter's")
    merge(folder / "adapter", folder / "out", base=folder / "base")
    out = folder / "out"
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "the adapter's"
    assert [(out / name).read_text() for name in ("LICENSE", "LICENSE.adapter")] == ["one", "two"]


@pytest.mark.parametrize("name", ["LICENSE", "USE_POLICY.md", "licence.txt"])
def test_no_licence_is_lost_to_a_later_adapters(folder, name):
    base, texts = folder / "base", ["the base's", "one", "two"]
    (base / name).write_text(texts[0])
    for index, text in enumerate([*texts[1:], "one"]):
        train(folder, size=0.1 + index, **QUERY)
        (folder / "adapter" / name).write_text(text)
        base = merge(folder / "adapter", folder / f"out{index}", base=base).output.path
    assert [path.read_text() for path in sorted(base.glob(f"{name}*"))] == texts
    assert len(open_checkpoint(base).source.side_files((f"{name}*",))) == 3


def test_an_adapter_that_is_saved_again_while_the_base_opens(folder, monkeypatch):
    opening = command.open_base

    def slowly(*arguments):
        train(folder, lora_alpha=99, **QUERY)
        return opening(*arguments)

    monkeypatch.setattr(command, "open_base", slowly)
    with pytest.raises(ToolError, match="changed while it was being read"):
        merge(folder / "adapter", folder / "out")
    assert not (folder / "out").exists()


@pytest.fixture
def cache(folder, monkeypatch):
    """`org/NAME` on the Hub is `folder/NAME`, and its downloads go to `cache/NAME`."""

    def download(repo, revision, patterns):
        served, local = (root / repo.removeprefix("org/") for root in (folder, folder / "cache"))
        for name in (n for n in patterns if (served / n).exists()):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(served / name, local / name)
        local.mkdir(parents=True, exist_ok=True)
        return local

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub, "file_names", lambda repo, _: list_files(folder / repo[4:]))
    edit_settings(folder, base_model_name_or_path="org/base")
    return folder / "cache"


def test_from_the_hub(folder, cache):
    (folder / "adapter/README.md").write_text("---\nlicense: mit\n---\n")
    base, adapter = merge("org/adapter", folder / "out").inputs
    assert (base.hub_id, adapter.hub_id) == ("org/base", "org/adapter")
    assert adapter.card == {"license": ["mit"]}


def test_a_trained_module_on_the_hub_that_is_a_pickle(folder, cache):
    (folder / "adapter/modules.json").write_text('[{"type": "Dense", "path": "2_Dense"}]')
    (folder / "adapter/2_Dense").mkdir()
    (folder / "adapter/2_Dense/pytorch_model.bin").touch()
    with pytest.raises(ToolError, match=r"2_Dense/pytorch_model\.bin may hold trained weights"):
        merge("org/adapter", folder / "out")


def test_a_quantized_base_is_not_downloaded(folder, cache):
    _quantized_base(folder)
    with pytest.raises(ToolError, match="org/base is quantized"):
        merge("org/adapter", folder / "out")
    assert not (cache / "base/model.safetensors").exists()


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("shard", ["1GB", "100KB"])
def test_merged_weights_beside_the_adapter_are_not_its_base(tmp_path, shard):
    model = train(tmp_path, **QUERY).merge_and_unload()
    model.save_pretrained(tmp_path / "adapter", max_shard_size=shard)
    merged_like(model, tmp_path)
    for named in (None, "/gone/base", str(tmp_path / "adapter")):
        edit_settings(tmp_path, base_model_name_or_path=named)
        with pytest.raises(ToolError, match=r"may already hold its update.*--base"):
            merge(tmp_path / "adapter", tmp_path / "again")


def test_an_adapter_is_not_merged_into_its_own_result(folder):
    merge(folder / "adapter", folder / "once")
    shutil.copytree(folder / "adapter", folder / "copy")
    with pytest.raises(ToolError, match="once already holds this adapter's update"):
        merge(folder / "copy", folder / "twice", base=folder / "once")


def test_the_adapters_own_folder_can_be_given_as_its_base(folder):
    adapter = folder / "adapter"
    merge(adapter, folder / "wanted")
    edit_settings(folder, base_model_name_or_path="/gone")
    shutil.copytree(folder / "base", adapter, dirs_exist_ok=True)
    merge(adapter, folder / "out", base=adapter)
    made, wanted = (load_file(folder / name / "model.safetensors") for name in ("out", "wanted"))
    torch.testing.assert_close(made, wanted)


STRETCHED = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}


@pytest.mark.parametrize("changed", [STRETCHED, {"num_hidden_layers": 1}, {"rms_norm_eps": 0.1}])
def test_the_config_is_the_one_that_was_trained_with(tmp_path, changed):
    model = train(tmp_path, load=changed, **QUERY)
    model.config.save_pretrained(tmp_path / "adapter")
    qlora = {"quantization_config": {"quant_method": "bitsandbytes"}, "use_cache": False}
    edit_json(tmp_path / "adapter/config.json", **qlora)
    assert merged_like(model, tmp_path)[1].config.use_cache
    assert not CAUSAL.from_pretrained(tmp_path / "out", output_loading_info=True)[1][
        "unexpected_keys"
    ]


def test_an_older_spelling_of_rope_keeps_the_bases_theta(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    save_tiny(tmp_path / "base", dtype=torch.float32, rope_parameters=rope)
    scaling = {"rope_type": "linear", "factor": 4.0}
    model = train(tmp_path, load={"rope_parameters": rope | scaling}, **QUERY)
    edit_json(tmp_path / "adapter/config.json", rope_scaling=scaling)
    merged_like(model, tmp_path)


def test_the_config_of_a_text_model_applies_to_its_multimodal_base(tmp_path):
    model = train(tmp_path, "qwen3.5-multimodal", target_modules=["up_proj"])
    model.config.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/config.json", max_position_embeddings=999)
    assert merged_like(model, tmp_path)[1].config.max_position_embeddings == 999


@pytest.mark.parametrize("has_file", [True, False])
def test_generation_stops_at_the_tuned_end_token_and_end_of_turn(folder, has_file):
    if not has_file:
        (folder / "base/generation_config.json").unlink()
    edit_json(save_tokenizer(folder / "adapter") / "tokenizer_config.json", eos_token="!")
    edit_json(folder / "base/config.json", eos_token_id=9)
    if has_file:
        edit_json(folder / "base/generation_config.json", eos_token_id=9)
    merge(folder / "adapter", folder / "out", base=folder / "base")
    assert CAUSAL.from_pretrained(folder / "out").generation_config.eos_token_id == [9, 4, 2]


@pytest.mark.parametrize("kept", ["tokenizer.json", "tokenizer_config.json", "tokenizer*"])
@pytest.mark.parametrize("in_file", [True, False])
def test_the_bases_template_stays_if_the_adapter_has_none(folder, kept, in_file):
    save_tokenizer(folder / "base", None if in_file else "the base's")
    if in_file:
        (folder / "base/chat_template.jinja").write_text("the base's")
    for path in set(save_tokenizer(folder / "adapter", None).glob("tokenizer*")):
        if not path.match(kept):
            path.unlink()
    merge(folder / "adapter", folder / "out", base=folder / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "out")
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("the base's", "^")


@pytest.mark.parametrize("stored", [True, False])
def test_what_peft_ignores_is_ignored(tmp_path, stored):
    model = train(tmp_path, "gemma4", **QUERY)
    edit_settings(tmp_path, unsloth_training_method="lora", use_gradient_checkpointing=True)
    idle, tower = "model.layers.2.self_attn.k_proj", "model.vision_tower.layers.0.q_proj"
    if stored:
        path = tmp_path / "base/model.safetensors"
        save_file(load_file(path) | {f"{idle}.weight": torch.ones(16, 64)}, path)
    extra = {f"{name}.lora_A.weight": torch.ones(4, 64) for name in (idle, tower)}
    extra |= {
        f"{idle}.lora_B.weight": torch.ones(16, 4),
        f"{tower}.lora_B.weight": torch.zeros(8, 4),
    }
    _edit_weights(lambda tensors: tensors | extra)(tmp_path)
    merged_like(model, tmp_path)


def test_each_setting_of_peft_has_been_judged():
    idle = """
        astra_config bias corda_config ensure_weight_tying eva_config exclude_modules
        fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout
        lora_ga_config megatron_core peft_version qalora_group_size runtime_config target_modules
        velora_config
    """
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields == {*peft_format._APPLIED, *peft_format.NOT_APPLIED, *idle.split()}


def test_an_adapter_that_was_saved_from_inside_wrappers(tmp_path):
    model = train(tmp_path, **QUERY)

    def wrapped(key):
        return "module._orig_mod." + key.replace(".self_attn", "._fsdp_wrapped_module.self_attn")

    _edit_weights(lambda tensors: {wrapped(key): t for key, t in tensors.items()})(tmp_path)
    merged_like(model, tmp_path)


def test_other_commands_name_this_one(folder):
    readers = (open_checkpoint, lambda spec: locate_model(spec).require_config())
    for read in (*readers, lambda spec: ModelTokenizer(locate_model(spec)).backend):
        for spec in ("adapter", "adapter/adapter_model.safetensors"):
            with pytest.raises(ToolError, match=r"ckpt-run merge \S+/adapter -o DIR"):
                read(folder / spec)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "'IA3', and only LORA"),
        ({"init_lora_weights": "pissa"}, "'pissa', which changes the base"),
        ({"alora_invocation_tokens": [4]}, "`alora_invocation_tokens`"),
        ({"layer_replication": [[0, 1]]}, "`layer_replication`"),
        ({"target_parameters": ["experts"]}, "`target_parameters`"),
        ({"use_future": True, "peft_version": "1.0.0"}, "`use_future`"),
        ({"r": "4"}, "`r` .* must be a whole number"),
        ({"r": 0}, "the rank of .* is 0"),
        ({"r": 8}, r"with rank 8 needs \[8, 64\]"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"base_model_name_or_path": None}, "give it with --base"),
        ({"base_model_name_or_path": "/no/such/model"}, "does not exist; give it with --base"),
    ],
)
def test_settings_that_are_not_applied_are_refused(folder, changes, message):
    edit_settings(folder, **changes)
    with pytest.raises(ToolError, match=message):
        merge(folder / "adapter", folder / "out")
    assert not (folder / "out").exists()


def _edit_weights(change):
    def apply(folder):
        path = folder / "adapter/adapter_model.safetensors"
        save_file(change(load_file(path)), path)

    return apply


def _quantized_base(folder):
    path = folder / "base/config.json"
    method = {"quantization_config": {"quant_method": "bitsandbytes"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | method))


def _added_token(folder):
    path = save_tokenizer(folder / "adapter") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens": [{"id": VOCAB}]}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_edit_weights(lambda t: {}), "holds no tensors"),
        (_edit_weights(lambda t: {k: v * torch.nan for k, v in t.items()}), "not finite"),
        (_edit_weights(lambda t: {k: v for k, v in t.items() if "_A" in k}), "lacks .*lora_B"),
        (_edit_weights(lambda t: {k.replace(".1.", ".7."): v for k, v in t.items()}), "has no mod"),
        (_edit_weights(lambda t: t | {"model.norm.weight": torch.ones(3)}), r"the shape \[3\]"),
        (lambda f: (f / "adapter/adapter_model.safetensors").unlink(), "pickle"),
        (lambda f: (f / "adapter/adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda f: (f / "adapter/non_lora_trainables.bin").touch(), "may hold trained weights"),
        (lambda f: save_tiny(f / "base", hidden_size=32), "trained on"),
        (_quantized_base, "quantized with bitsandbytes; give the model that it was made from"),
        (lambda f: edit_json(f / "adapter/config.json", model_type="gpt2"), "for a gpt2 model"),
        (_added_token, "save_embedding_layers=True"),
    ],
)
def test_files_that_do_not_fit_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(ToolError, match=message):
        merge(folder / "adapter", folder / "out", base=folder / "base")
    assert not (folder / "out").exists()
