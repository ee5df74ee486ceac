"""The chart's points for other tools that make SmolLM2 small."""

import shutil
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import coreai_presets
import llama_cpp
from harness import LM, Bench, Case, Skipped
from models import transformers_logits
from results import Point
from small_models import float16_bundle, on_package, on_protocols

from ckpt_run.tokenizer.bundling import bytes_beside_package
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.disk.hashing import hash_path
from manifest_common.model.source import locate_model


def coremltools_palettes(bits: int, bench: Bench) -> Iterator[Point]:
    """`palettize_weights` on every matrix of our float16 package: k-means for each 32 rows."""
    import coremltools as ct
    from coremltools.optimize import coreml as optimize

    bundle, small = float16_bundle(bench), bench.work / "palettized.mlpackage"
    package = next(bundle.glob("*.mlpackage"))
    beside = hash_path(bundle).bytes - hash_path(package).bytes
    model = ct.models.MLModel(str(package), skip_model_load=True)
    matrices = [
        name
        for name, weight in optimize.get_weights_metadata(model).items()
        if any(op.op_type == "linear" for op in weight.child_ops)
    ]
    each = optimize.OpPalettizerConfig("kmeans", bits, granularity="per_grouped_channel")
    config = optimize.OptimizationConfig(op_name_configs=dict.fromkeys(matrices, each))
    optimize.palettize_weights(model, config).save(str(small))
    size = hash_path(small).bytes + beside
    yield Point("coremltools palettes", f"{bits} bits", size, on_package(bench, LM, small))


def gguf_types(bench: Bench) -> Iterator[Point]:
    if not shutil.which("llama-quantize"):
        raise Skipped("llama.cpp is not installed")
    for kind in ("Q5_K_M", "Q4_K_M", "IQ4_XS", "IQ3_XS"):
        model, size = llama_cpp.quantized(bench, locate_model(LM).folder, kind)
        yield Point("llama.cpp", kind, size, on_protocols(bench, LM, transformers_logits(model)))


def coreai_opt(bench: Bench) -> Iterator[Point]:
    """Each is given the files that our bundle has beside its package."""
    if not find_spec("coreai_opt"):
        raise Skipped("coreai-opt is not installed")
    beside = bytes_beside_package(ModelTokenizer(locate_model(LM)))
    for preset in coreai_presets.PRESETS:
        model, size = coreai_presets.compressed(preset)
        kl = on_protocols(bench, LM, transformers_logits(model))
        yield Point("coreai-opt presets", preset, size + beside, kl)


CASES = {
    "llama.cpp": Case(gguf_types, headline=True),
    "coremltools-6": Case(partial(coremltools_palettes, 6), headline=True),
    "coremltools-4": Case(partial(coremltools_palettes, 4), headline=True),
    "coreai-opt": Case(coreai_opt, headline=True),
}
