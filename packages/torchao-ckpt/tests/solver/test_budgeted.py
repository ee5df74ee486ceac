"""Checkpoints that fill a budget: their format, their size, and what they gain."""

import json
import zlib

import numpy as np
import pytest
import scipy.linalg
import torch
import transformers
from ckpt_models import FAMILIES, save_tiny, save_tokenizer, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torchao_models import outputs, read_file, relative_error, run

import torchao_ckpt
from manifest_common import ToolError, UsageError
from torchao_ckpt import Recipe, plan_quantization, quantize_checkpoint
from torchao_ckpt.numerics.devices import best_device

CAUSAL = sorted(FAMILIES.keys() - {"bert", "t5"})


def palette(**options):
    return Recipe("palette", **{"samples": 6} | options)


def as_documented(tensors, metadata, name):
    """A weight's values, read as the manual says and with none of the project's code."""
    data, stem = json.loads(metadata[name])["_data"], name.removesuffix("weight") + "_weight_"
    part = {k.removeprefix(stem): v.numpy() for k, v in tensors.items() if k.startswith(stem)}
    width, rows = data["shape"][0 if data["transposed"] else 1], []
    for number, (count, bits, group, *block) in enumerate(data["tiers"]):
        mark = str(number or "")
        for row in range(count):
            values = part["qdata" + mark][row]
            if bits < 8:
                whole = int.from_bytes(values.tobytes(), "little")
                places = [whole >> bits * column & 2**bits - 1 for column in range(width)]
                signed = np.array([place - 16 * (place > 7) for place in places])
                values = signed if block else part["palette" + mark][row // group][places]
            scales = np.repeat(part["scale" + mark][row], block[0] if block else width)
            rows.append(values.astype(float) * scales)
    matrix = np.array(rows)[part.get("order", slice(None))]
    block = scipy.linalg.hadamard(data["rotation"]) / data["rotation"] ** 0.5
    matrix = matrix @ np.kron(np.eye(width // len(block)), block)
    matrix = matrix @ part["mixing"] if "mixing" in part else matrix * part.get("columns", 1)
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


@pytest.mark.parametrize(
    ("kind", "target"), [("palette", "gpu"), ("palette", "neural-engine"), ("blockwise", "gpu")]
)
def test_a_budget_is_filled_and_more_bytes_lose_less(kind, target, wordy, tmp_path):
    recipe = Recipe(kind, target=target, samples=6)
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
    assert losses[2][1] > losses[0][1] - copies * 1024 * 64 // 2  # less than a tier's next step

    name = "model.embed_tokens.weight"
    assert len(manifest.results["widths"][name]) > 1
    assert "model.embed_tokens._weight_mixing" in tensors
    table = torchao_ckpt.load(out, dtype="float32").get_parameter(name)
    torch.testing.assert_close(table.data, as_documented(tensors, metadata, name))
    if target == "neural-engine":
        for name in manifest.results["widths"]:
            tiers = json.loads(metadata[name])["_data"]["tiers"]
            assert all(b == 8 or (b in (4, 6) and group == rows) for rows, b, group in tiers)
        assert not any(key.endswith("_order") for key in tensors)


def test_blockwise_sets_costly_rows_apart_within_one_op_a_linear(tmp_path):
    model = tiny("llama", hidden_size=128, intermediate_size=512, num_hidden_layers=3)
    for layer in model.model.layers:
        for linear in (layer.mlp.up_proj, layer.mlp.gate_proj):
            linear.weight.data[5::16] *= 8
    model.save_pretrained(tmp_path / "m")
    source, recipe = save_tokenizer(tmp_path / "m"), Recipe("blockwise", samples=4)
    limit = plan_quantization(source, recipe, max_bytes="1GB").smallest_bytes + 150_000
    asked = {"max_bytes": limit, "max_total_kl": "none"}
    widths = quantize_checkpoint(source, tmp_path / "out", recipe, **asked).results["widths"]
    split = [name for name, tiers in widths.items() if len(tiers) > 1]
    assert 0 < 3 * len(split) <= 21
    tensors, metadata = read_file(tmp_path / "out/model.safetensors")
    assert not any(key.endswith("_columns") for key in tensors)
    loaded = torchao_ckpt.load(tmp_path / "out", dtype="float32")
    for name in split:
        stored = as_documented(tensors, metadata, name)
        torch.testing.assert_close(loaded.get_parameter(name).data, stored)
        if "up_proj" in name or "gate_proj" in name:
            places = tensors[name.replace(".weight", "._weight_order")][5::16]
            assert (places < widths[name][0][0]).float().mean() > 0.8


def test_palettes_that_read_one_input_share_their_transform(wordy, tmp_path):
    quantize_checkpoint(wordy, tmp_path / "out", palette(bits=4))
    tensors = read_file(tmp_path / "out/model.safetensors")[0]
    q, k, v, gate, up = (
        tensors[f"model.layers.1.{module}_proj._weight_columns"].tolist()
        for module in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    )
    assert q == k == v != gate == up
    assert "model.layers.1.mlp.down_proj._weight_columns" not in tensors


def test_coarse_int8_fills_its_download_and_more_bytes_lose_less(wordy, tmp_path):
    recipe, found = Recipe("int8-coarse", samples=6), []
    smallest = plan_quantization(wordy, recipe, max_download="1GB").smallest_bytes
    with pytest.raises(ToolError, match=f"--max-download .* smallest that can is {smallest:,}"):
        plan_quantization(wordy, recipe, max_download=smallest - 1)
    for spare in (0, 50_000):
        out = tmp_path / str(spare)
        results = quantize_checkpoint(wordy, out, recipe, max_download=smallest + spare).results
        assert results["download_bytes"] <= smallest + spare
        tensors, metadata = read_file(out / "model.safetensors")
        values = [t.numpy() for key, t in tensors.items() if "qdata" in key]
        assert {array.dtype.name for array in values} == {"int8"}
        huffman = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        size = sum(len(huffman.compress(array)) for array in values) + len(huffman.flush())
        found.append((results["total"]["kl"], size))
    assert found[1][0] < found[0][0] / 3
    assert found[1][1] - found[0][1] == pytest.approx(50_000, rel=0.05)
    name = "model.layers.0.mlp.up_proj.weight"
    loaded = torchao_ckpt.load(out, dtype="float32").get_parameter(name)
    torch.testing.assert_close(loaded.data, as_documented(tensors, metadata, name))


@pytest.mark.parametrize("kind", ["blockwise", "palette", "int8-coarse"])
def test_a_dead_mlp_and_a_width_that_no_block_divides_are_stored_soundly(kind, tmp_path):
    model = tiny("llama", intermediate_size=72)
    model.model.layers[0].mlp.up_proj.weight.data.zero_()
    model.save_pretrained(tmp_path / "m")
    limit = {"max_download" if kind == "int8-coarse" else "max_bytes": "1GB"}
    source, recipe = save_tokenizer(tmp_path / "m"), Recipe(kind, samples=2)
    assert (
        quantize_checkpoint(source, tmp_path / "o", recipe, **limit).results["total"]["kl"] < 1e-3
    )


def test_a_longer_context_takes_room_in_the_bundle_and_memory_on_the_device(tmp_path, capsys):
    source = save_tokenizer(save_tiny(tmp_path, max_position_embeddings=8192))
    args = ["quantize", source, "--dry-run", "--context"]
    short, long = (
        run(capsys, *args, context, "--type", "blockwise", "--max-bytes", "1GB")[1]
        for context in (512, 8192)
    )
    assert long["smallest_bytes"] > short["smallest_bytes"]
    assert long["device_memory"]["cache_bytes"] == 16 * short["device_memory"]["cache_bytes"] > 0
    int8 = run(capsys, *args, 512)[1]["device_memory"]
    assert int8["cache_bytes"] == short["device_memory"]["cache_bytes"]
    code, _, message = run(capsys, *args, 8193)
    assert code == 2 and "8,192 positions" in message


def test_the_same_seed_gives_the_same_bytes(wordy, tmp_path, monkeypatch):
    digests = []
    for number, seed in enumerate((0, 0, 1)):
        out, recipe = tmp_path / str(number), palette(bits=4, seed=seed)
        digests.append(quantize_checkpoint(wordy, out, recipe).output.sha256)
        monkeypatch.setenv("COREFIT_CACHE", str(tmp_path / "empty"))
    assert digests[0] == digests[1] != digests[2]


def test_the_commands_read_it_and_transformers_refuses_it(wordy, tmp_path, capsys):
    out, args = tmp_path / "out", ["quantize", wordy, "--type", "palette", "--max-bytes", "0.46MB"]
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
        ({"type": "blockwise"}, "either --max-bytes"),
        ({"type": "blockwise", "bits": 6}, "one of 4, 8"),
        ({"type": "blockwise", "bits": 4, "target": "neural-engine"}, "use --type palette"),
        ({"type": "int8-coarse"}, "takes --max-download"),
        ({"type": "int8-coarse", "bits": 4}, "--bits does not apply"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, words, wordy):
    with pytest.raises(UsageError, match=words):
        plan_quantization(wordy, Recipe(**options))


def test_an_encoder_decoder_is_refused(tmp_path):
    with pytest.raises(ToolError, match="token ids alone"):
        plan_quantization(save_tiny(tmp_path, "t5"), palette(bits=4))


@pytest.mark.parametrize("kind", ["palette", "blockwise"])
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_gpu_loses_as_little_as_a_cpu(device, kind, wide, tmp_path):
    if best_device().type != device:
        pytest.skip(f"needs {device}")
    recipe = Recipe(kind, bits=4, samples=6)
    cpu, gpu = (
        quantize_checkpoint(wide, tmp_path / name, recipe, device=name).results["total"]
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
        for kind in ("palette", "blockwise"):
            recipe = Recipe(kind, bits=4, samples=1)
            quantize_checkpoint(wide, tmp_path / kind, recipe, verify=False)
        torch.eye(3)[1:, 1:].addr_(torch.ones(2), torch.ones(2))
    assert watch.found == {"addr_"}
