"""Palette checkpoints: their format, their budget, and what they gain."""

import json

import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from ckpt_models import FAMILIES, save_tiny, save_tokenizer, tiny, token_ids
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torchao_models import outputs, read_file, relative_error, run

import torchao_ckpt
from ckpt_run.format.packing import unpack
from ckpt_run.rounding.feedback import Feedback
from ckpt_run.running.loading import StreamedModel
from manifest_common import Row, ToolError, UsageError, open_checkpoint
from torchao_ckpt import Recipe, plan_quantization, quantize_checkpoint
from torchao_ckpt.numerics.devices import best_device
from torchao_ckpt.palettes import sensitivity
from torchao_ckpt.palettes.fitting import Slab
from torchao_ckpt.palettes.widths import choose_widths

CAUSAL = sorted(FAMILIES.keys() - {"bert", "t5"})


def palette(**options):
    return Recipe("palette", **{"samples": 6} | options)


def as_documented(tensors, metadata, name):
    """A weight's values, read as the manual says and with none of the project's code."""
    data, stem = json.loads(metadata[name])["_data"], name.removesuffix("weight") + "_weight_"
    part = {k.removeprefix(stem): v.numpy() for k, v in tensors.items() if k.startswith(stem)}
    width, rows = data["shape"][0 if data["transposed"] else 1], []
    for number, (count, bits, group) in enumerate(data["tiers"]):
        mark = str(number or "")
        for row in range(count):
            values = part["qdata" + mark][row]
            if bits < 8:
                whole = int.from_bytes(values.tobytes(), "little")
                places = [whole >> bits * column & 2**bits - 1 for column in range(width)]
                values = part["palette" + mark][row // group][places]
            rows.append(values.astype(float) * part.get("scale" + mark, np.ones(count))[row])
    matrix = np.array(rows)[part.get("order", slice(None))]
    block = scipy.linalg.hadamard(data["rotation"]) / data["rotation"] ** 0.5
    matrix = matrix @ np.kron(np.eye(width // len(block)), block)
    matrix = matrix @ part["mixing"] if "mixing" in part else matrix * part["columns"]
    return torch.tensor(matrix.T if data["transposed"] else matrix).float()


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A table large enough for tiers and mixing, of a size that no group divides."""
    folder = tmp_path_factory.mktemp("wordy")
    return save_tokenizer(save_tiny(folder, "qwen2", vocab_size=3001, tie_word_embeddings=True))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its matrices take several strips of a sum, and several batches of columns."""
    sizes = {"hidden_size": 224, "intermediate_size": 448, "num_hidden_layers": 1}
    return save_tokenizer(save_tiny(tmp_path_factory.mktemp("wide"), vocab_size=5400, **sizes))


@pytest.mark.parametrize("family", CAUSAL)
def test_every_family_is_quantized_and_loads(family, tmp_path):
    source = save_tokenizer(save_tiny(tmp_path / "source", family))
    found = quantize_checkpoint(source, tmp_path / "out", palette(bits=6, samples=2)).results
    assert found["uncalibrated"] == [] and found["total"]["kl"] < 0.003
    assert {bits for tiers in found["widths"].values() for _, bits in tiers} == {6}
    model = torchao_ckpt.load(tmp_path / "out", dtype="float32")
    assert 0 < relative_error(outputs(model), outputs(tiny(family).float())) < 0.2
    tensors, metadata = read_file(tmp_path / "out/model.safetensors")
    torchao_ckpt.dequantize_checkpoint(tmp_path / "out", tmp_path / "plain", dtype="float32")
    plain = read_file(tmp_path / "plain/model.safetensors")[0]
    for name in list(found["widths"])[:4]:
        torch.testing.assert_close(plain[name], as_documented(tensors, metadata, name))


@pytest.mark.parametrize("target", ["gpu", "neural-engine"])
def test_a_budget_is_filled_and_more_bytes_lose_less(target, wordy, tmp_path):
    recipe = palette(target=target)
    smallest = plan_quantization(wordy, recipe, max_bytes="1GB").smallest_bytes
    with pytest.raises(ToolError, match=f"smallest that can is {smallest:,}"):
        quantize_checkpoint(wordy, tmp_path / "no", recipe, max_bytes=str(smallest - 1))
    losses, copies = [], 1 if target == "gpu" else 2  # of the tied table, in the bundle
    for spare in (0, 40_000, 100_000):
        out = tmp_path / str(spare)
        manifest = quantize_checkpoint(wordy, out, recipe, max_bytes=str(smallest + spare))
        tensors, metadata = read_file(out / "model.safetensors")
        used = sum(t.nbytes * (copies if "embed" in key else 1) for key, t in tensors.items())
        losses.append((manifest.results["total"]["kl"], used - spare))
        assert manifest.output.bytes <= smallest + spare
    assert losses[0][0] > losses[1][0] > losses[2][0] < losses[0][0] / 2
    assert losses[2][1] > losses[0][1] - copies * 1024 * 64 // 4  # less than a tier's next step

    name = "model.embed_tokens.weight"
    tiers = manifest.results["widths"][name]
    assert len(tiers) > 1 and "model.embed_tokens._weight_mixing" in tensors
    table = torchao_ckpt.load(out, dtype="float32").get_parameter(name)
    torch.testing.assert_close(table.data, as_documented(tensors, metadata, name))
    if target == "neural-engine":
        for name in manifest.results["widths"]:
            data = json.loads(metadata[name])["_data"]
            assert all(b == 8 or (b in (4, 6) and g == 8) for _, b, g in data["tiers"])
            assert not data["row_scales"]
        assert not any(key.endswith("_order") for key in tensors)


@pytest.mark.parametrize("family", ["granite", "gemma2", "gemma4"])
def test_sensitivities_predict_the_loss_of_a_small_error(family, tmp_path):
    folder = save_tiny(tmp_path / "m", family, tie_word_embeddings=False, logits_scaling=0.5)
    ids = token_ids(64, 48)
    keys = ["model.layers.0.mlp.down_proj.weight", "model.embed_tokens.weight", "lm_head.weight"]
    if family == "gemma4":  # the later layers read these values as well
        keys += ["model.embed_tokens_per_layer.weight", "model.layers.0.self_attn.v_proj.weight"]
    rows = [Row(row, [1] * 48) for row in ids.tolist()]
    streamed = StreamedModel(open_checkpoint(folder), keep=False)
    found = dict(sensitivity.measure(streamed, rows, keys, tmp_path, 0))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        p = model(ids).logits.log_softmax(-1)
        for key in keys:
            weight = model.get_parameter(key)
            error = 0.002 * torch.randn_like(weight)
            weight += error
            true = (p.exp() * (p - model(ids).logits.log_softmax(-1))).sum(-1).mean()
            weight -= error
            predicted = found[key].rows @ ((error @ found[key].hessian) * error).sum(1) / 2
            assert 0.6 < predicted / true < 1.6, key


def test_a_tied_table_that_is_stored_twice_still_counts_as_the_head(tmp_path):
    folder, key = save_tiny(tmp_path / "m"), "model.embed_tokens.weight"
    rows = [Row(row, [1] * 12) for row in token_ids().tolist()]

    def hessian():
        streamed = StreamedModel(open_checkpoint(folder), keep=False)
        return dict(sensitivity.measure(streamed, rows, [key], tmp_path, 0))[key].hessian

    once = hessian()
    tensors = {name: t.clone() for name, t in read_file(folder / "model.safetensors")[0].items()}
    tensors["lm_head.weight"] = tensors[key].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(hessian(), once)


def test_widths_go_where_they_save_most():
    options = {
        ("dull", 0): {3: (30, 1.0), 4: (40, 0.25), 8: (80, 0.0)},
        ("sharp", 0): {3: (30, 64.0), 4: (40, 16.0), 8: (80, 0.0)},
    }
    found = [list(choose_widths(options, spare).values()) for spare in (9, 10, 20, 50, 60)]
    assert found == [[3, 3], [3, 4], [4, 4], [3, 8], [4, 8]]


def test_the_same_seed_gives_the_same_bytes(wordy, tmp_path):
    digests = [
        quantize_checkpoint(wordy, tmp_path / str(i), palette(bits=4, seed=seed)).output.sha256
        for i, seed in enumerate((0, 0, 1))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_the_commands_read_it_and_transformers_refuses_it(wordy, tmp_path, capsys):
    out, args = tmp_path / "out", ["quantize", wordy, "--type", "palette", "--max-bytes", "0.35MB"]
    code, plan, _ = run(capsys, *args, "--dry-run")
    assert code == 0 and 3 < plan["bits"] < 8
    code, manifest, _ = run(capsys, *args, "--samples", 4, "-o", out)
    assert code == 0 and manifest["results"]["bytes"] == pytest.approx(plan["bytes"], rel=0.1)
    assert "palette" in "".join(run(capsys, "inspect", out)[1]["bytes_by_storage"])
    assert run(capsys, "compare", wordy, out)[1]["kl"] == manifest["results"]["total"]["kl"]
    with pytest.raises(ValueError, match=r"torchao_ckpt\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"type": "palette"}, "either --max-bytes"),
        ({"type": "palette", "bits": 5}, "3, 4, 6, 8"),
        ({"type": "palette", "bits": 3, "target": "neural-engine"}, "4, 6, 8"),
        ({"type": "palette", "bits": 4, "embeddings": "int8"}, "--embeddings does not apply"),
        ({"type": "palette", "bits": 4, "samples": 0}, "add --calib"),
        ({"type": "palette", "bits": 4, "samples": -1}, "--samples must be"),
        ({"bits": 4}, "--bits applies only"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, words, wordy):
    with pytest.raises(UsageError, match=words):
        plan_quantization(wordy, Recipe(**options))


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(ToolError, match="causal language model"):
        plan_quantization(save_tiny(tmp_path, "bert"), palette(bits=4))


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_gpu_loses_as_little_as_a_cpu(device, wide, tmp_path):
    if best_device().type != device:
        pytest.skip(f"needs {device}")
    cpu, gpu = (
        quantize_checkpoint(wide, tmp_path / name, palette(bits=4), device=name).results["total"]
        for name in ("cpu", device)
    )
    assert gpu["kl"] == pytest.approx(cpu["kl"], rel=0.3)


class WritesIntoViews(TorchDispatchMode):
    """Notes each product or `out=` whose target is strided, or starts inside its storage."""

    PRODUCTS = ("addmm_", "addmv_", "addr_", "addbmm_", "baddbmm_", "addcmul_", "addcdiv_")

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        target = args[0] if name in self.PRODUCTS else kwargs.get("out")
        if target is not None and (target.storage_offset() or not target.is_contiguous()):
            self.found.add(name)
        return func(*args, **kwargs)


def test_no_product_is_written_into_a_view_which_mps_gets_wrong(wide, tmp_path):
    with WritesIntoViews() as watch:
        quantize_checkpoint(wide, tmp_path / "out", palette(bits=4, samples=1), verify=False)
        torch.eye(3)[1:, 1:].addr_(torch.ones(2), torch.ones(2))
    assert watch.found == {"addr_"}


@pytest.mark.parametrize(("bits", "best"), [(3, 0.03455), (4, 0.009501), (6, 0.000644)])
def test_a_palette_of_normal_values_is_as_good_as_lloyd_and_maxs(bits, best):
    torch.manual_seed(0)
    values, ones = torch.randn(64, 2048), torch.ones(2048)
    rows = Slab(values, torch.ones(64), ones, 64, row_scales=False)
    assert 2 * rows.loss(bits) / values.numel() == pytest.approx(best, rel=0.06)
    parts = rows.round(bits, Feedback.of(torch.eye(2048)))
    restored = parts["palette"][0].float()[unpack(parts["qdata"].numpy(), bits, 2048).astype(int)]
    assert (restored - values).square().mean().item() == pytest.approx(best, rel=0.06)
