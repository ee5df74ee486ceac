"""Every family, in every interface, against transformers in float32."""

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import torch
import transformers

import coreml_run
from coreml_export_llm.network.decoder import decode, logits
from coreml_export_llm.network.measuring import NumpyGraph
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.rescaling import Room, unscaled
from coreml_export_llm.network.sequence import Packed, Sequence
from coreml_export_llm.source.architecture import read_architecture
from coreml_export_llm.source.tensors import Tensors
from manifest_common import open_checkpoint

MEAN_KL, WORST_KL = 2e-4, 5e-3  # float16 rounding gives about 2e-5 and, on the worst token, 1e-3
SIZES = [11, 14, *[1] * 6, 15, 1, 1]  # prefill, chunks and steps, past each window, to the end


def assert_close(model, ids, logits):
    divergence = models.kl(models.expected(model, ids), logits)
    assert divergence.mean() < MEAN_KL and divergence.max() < WORST_KL, divergence


@pytest.fixture(scope="module", params=models.FAMILIES)
def family(request, tmp_path_factory):
    model = models.make_model(request.param)
    return model, models.save(model, tmp_path_factory.mktemp("model"))


def test_stateful(family, tmp_path):
    model, folder = family
    ids, package = models.tokens(48), calls.exported(folder, tmp_path / "b")
    assert_close(model, ids, calls.stateful(package, ids, SIZES))
    # A blockwise budget spends up to one further op for each linear, and promises 15% at most.
    ops = [op.type for op in calls.operations(package) if not op.type.startswith("const")]
    assert ops.count("linear") <= 0.15 * len(ops)


def test_without_float16_rounding_the_arithmetic_is_the_same(family, tmp_path):
    """Only the constants are still rounded, so a wrong epsilon or activation would show."""
    model, folder = family
    calls.exported(folder, tmp_path / "b")
    ids = models.tokens(48)
    logits = calls.stateful(coreml_run.load(tmp_path / "b", precision="float32"), ids, SIZES)
    assert models.kl(models.expected(model, ids), logits).mean() < 1e-5


def test_measuring_follows_the_same_arithmetic(family):
    model, folder = family
    checkpoint = open_checkpoint(folder)
    arch = read_architecture(checkpoint.config)
    net, ids = Decoder(NumpyGraph(), arch, Tensors(checkpoint, arch)), models.tokens(70)
    got = logits(net, decode(net, Sequence(net, np.array([ids]), len(ids)), unscaled(arch)))
    np.testing.assert_allclose(got[0], models.expected(model, ids), atol=2e-3, rtol=1e-3)


def test_logits_under_padding(family, tmp_path):
    model, folder = family
    package = calls.exported(folder, tmp_path / "b", interface="logits")
    for count, left in [(48, 0), (30, 0), (30, 18), (30, 5), (1, 47)]:
        ids = models.tokens(count)
        assert_close(model, ids, calls.padded(package, ids, left))


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "olmo2", "gemma4", "lfm2"])
def test_padding_is_safe_where_subnormal_epsilons_read_as_zero(name, tmp_path, monkeypatch):
    model = models.make_model(name)
    model.get_input_embeddings().weight.data[7] = 0  # as a pad token's is, until it is trained
    folder = models.save(model, tmp_path / "m")
    package = calls.exported(folder, tmp_path / "b", interface="logits")
    ids = [8 if token == 7 else token for token in models.tokens(20)]
    wanted, exact = models.expected(model, ids), torch.layer_norm

    def flushing(x, shape, gamma, beta, epsilon):
        return exact(x, shape, gamma, beta, epsilon if epsilon >= 2**-14 else 0)

    monkeypatch.setattr(torch, "layer_norm", flushing)
    for left in (0, 9):
        assert models.kl(wanted, calls.padded(package, ids, left)).mean() < MEAN_KL


@pytest.mark.parametrize("name", [name for name in models.FAMILIES if name != "qwen3.5"])
def test_swift_transformers(name, tmp_path):
    model = models.make_model(name)
    folder = models.save(model, tmp_path / "m")
    package = calls.exported(folder, tmp_path / "b", interface="swift-transformers")
    ids = models.tokens(48)
    assert_close(model, ids, calls.swift_transformers(package, ids, SIZES))


ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        },
        YARN,
        {**YARN, "truncate": False, "beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling(rope, tmp_path):
    model = models.make_model(rope_parameters={**rope, "rope_theta": 500.0})
    folder = models.save(model, tmp_path / "m")
    # As transformers 4 saved it, which is what most published checkpoints have.
    older = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    models.edit_config(folder, rope_parameters=None, rope_scaling=older, rope_theta=500.0)
    ids = models.tokens(48)
    assert_close(model, ids, calls.stateful(calls.exported(folder, tmp_path / "b"), ids, [48]))


def test_a_top_level_original_length_wins_as_in_transformers():
    fields = {"rope_scaling": YARN, "original_max_position_embeddings": 128}
    rotary = models.make_model(**fields).model.rotary_emb
    rope = read_architecture({**models.BASE, "model_type": "llama", **fields}).layers[0].rope
    np.testing.assert_allclose(rope.frequencies, rotary.inv_freq, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "query", "key"), [("qwen2", 50, 130), ("qwen2", 300, 400), ("ernie4.5", 50, 130)]
)
def test_query_and_key_biases_in_the_hundreds(name, query, key, tmp_path):
    model = models.make_model(name, head_dim=16)
    attention = model.model.layers[0].self_attn
    for projection, size in [(attention.q_proj, query), (attention.k_proj, key)]:
        projection.bias.data.view(-1, 8)[:, 7] = size  # each head's slowest rotating pair
    folder, ids = models.save(model, tmp_path / "m"), models.tokens(48)
    cached = calls.stateful(calls.exported(folder, tmp_path / "a"), ids, SIZES)
    fixed = calls.padded(calls.exported(folder, tmp_path / "b", interface="logits"), ids, 0)
    for got in (cached, fixed):
        assert models.kl(models.expected(model, ids), got).mean() < 1e-3


def test_longrope_switches_where_transformers_does(tmp_path):
    model = models.make_longrope()
    folder = models.save(model, tmp_path / "m")
    cached = calls.exported(folder, tmp_path / "a")
    fixed = calls.exported(folder, tmp_path / "b", interface="logits")
    for count, sizes in [(20, [10, 9, 1]), (21, [21]), (40, [30, 9, 1])]:
        ids = models.tokens(count)
        assert_close(model, ids, calls.stateful(cached, ids, sizes))
        assert_close(model, ids, calls.padded(fixed, ids, 3))


def test_positions_stay_exact_far_into_the_context(tmp_path):
    model = models.make_model(max_position_embeddings=2048, num_hidden_layers=1)
    package = calls.exported(models.save(model, tmp_path / "m"), tmp_path / "b", context=2048)
    ids = models.tokens(2048)
    assert_close(model, ids, calls.stateful(package, ids, [1024, 1022, 1, 1]))


@pytest.mark.parametrize("repeated", [False, True])
def test_delta_rule_over_several_chunks(repeated, tmp_path):
    """A repeated token gives equal keys, which make the hardest system to solve."""
    model = models.make_model("qwen3.5")
    ids = [1] + [9] * 149 if repeated else models.tokens(150, seed=1)
    folder = models.save(model, tmp_path / "m")
    cached = calls.exported(folder, tmp_path / "a", context=160)
    assert_close(model, ids, calls.stateful(cached, ids, [64, 64, 2, 17, 1, 1, 1]))
    fixed = calls.exported(folder, tmp_path / "b", interface="logits", context=160)
    for left in (0, 10):
        assert_close(model, ids, calls.padded(fixed, ids, left, 160))


SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PIXTRAL = {**SIGLIP, "model_type": "pixtral", "head_dim": 8, "image_size": 28}
VISION = {
    "gemma3": ("gemma3", {**SIGLIP, "image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4", {**SIGLIP, "num_key_value_heads": 2, "position_embedding_size": 8}),
    "mistral3": ("mistral", PIXTRAL),
    "mistral3 ministral3": ("ministral3", PIXTRAL),
    "qwen3_5": (
        "qwen3.5",
        {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    ),
}


@pytest.mark.parametrize("kind", VISION)
def test_text_model_of_a_multimodal_checkpoint(kind, tmp_path):
    name, vision = VISION[kind]
    towers = {"vision_config": vision, **({"audio_config": SIGLIP} if kind == "gemma4" else {})}
    text = models.make_config(name).to_dict()
    config = transformers.AutoConfig.for_model(
        kind.split()[0], text_config=text, tie_word_embeddings="gemma" in kind, **towers
    )
    model = models.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    package = calls.exported(models.save(model, tmp_path / "m"), tmp_path / "b", verify=True)
    ids = models.tokens(48)
    assert_close(model, ids, calls.stateful(package, ids, SIZES))


@pytest.mark.parametrize("name", ["llama-biased", "gemma3", "gpt2", "gemma4", "lfm2"])
def test_a_residual_past_float16_is_rescaled(name, tmp_path, monkeypatch):
    model = models.make_model(name)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if (
                key.endswith(
                    (
                        "mlp.down_proj.weight",
                        "mlp.c_proj.weight",
                        "feedforward_layernorm.weight",
                        "w2.weight",
                    )
                )
                and "pre_" not in key
            ):
                weight *= 30000 if name == "gemma4" else 50000
            elif "per_layer_input_gate" in key:  # which reads the residual with no norm
                weight /= 256
    folder, ids = models.save(model, tmp_path / "m"), models.tokens(48)
    assert_close(model, ids, calls.stateful(calls.exported(folder, tmp_path / "a"), ids, SIZES))

    monkeypatch.setattr("coreml_export_llm.network.rescaling.ROOM", Room(np.inf, np.inf))
    assert not np.isfinite(calls.stateful(calls.exported(folder, tmp_path / "b"), ids, [48])).all()


@pytest.mark.parametrize("name", ["gemma3", "gpt2"])
def test_texts_that_are_measured_together_do_not_meet(name, tmp_path):
    model = models.make_model(name)
    checkpoint = open_checkpoint(models.save(model, tmp_path / "m"))
    arch = read_architecture(checkpoint.require_config())
    net, texts = (
        Decoder(NumpyGraph(), arch, Tensors(checkpoint, arch)),
        [models.tokens(9), models.tokens(12, 1)],
    )
    (found,) = logits(net, decode(net, Packed(net, texts), unscaled(arch)))
    assert_close(model, texts[0], found[:9])
    assert_close(model, texts[1], found[9:])


@pytest.mark.parametrize("interface", ["stateful", "swift-transformers"])
def test_attention_can_be_decomposed(llama, llama_model, tmp_path, interface):
    ids = models.tokens(48)
    call = calls.stateful if interface == "stateful" else calls.swift_transformers
    for decompose in (False, True):
        output = tmp_path / str(decompose)
        package = calls.exported(llama, output, interface=interface, decompose_attention=decompose)
        kinds = {op.type for op in calls.operations(package)}
        assert ("scaled_dot_product_attention" in kinds) != decompose
        assert_close(llama_model, ids, call(package, ids, SIZES))


def test_a_value_that_cannot_be_rescaled_is_refused(run, tmp_path):
    model = models.make_model("olmo2")
    model.model.layers[0].post_feedforward_layernorm.weight.data *= 30000
    folder = models.save(model, tmp_path / "m")
    run("export", folder, "-o", "b", "--context", 16, "--no-verify").refused("layer 1", "float16")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoints(dtype, tmp_path):
    folder = models.save(
        models.make_model("qwen2").to(dtype), tmp_path / "m", max_shard_size="40KB"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = models.tokens(48)
    assert_close(model, ids, calls.stateful(calls.exported(folder, tmp_path / "b"), ids, [48]))
