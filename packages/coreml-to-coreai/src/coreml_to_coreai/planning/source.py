"""Which packages convert, and the functions that their asset gets."""

from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package
from coreml_run.publishing import swift
from coreml_to_coreai.planning import engine
from coreml_to_coreai.planning.fusing import fuse
from manifest_common import ToolError


def is_language_model(package: Package) -> bool:
    """Whether the exporter wrote it. Another converter's keeps its inputs, like any package."""
    return package.metadata.get(metadata.INTERFACE, "encoder") != "encoder"


def planned_functions(package: Package) -> list[Function]:
    if is_language_model(package):
        return [fuse(engine.for_engine(package))]
    return [fuse(package.function(name)) for name in package.functions]


def require_convertible(package: Package) -> None:
    if is_language_model(package):
        _require_fit_for_engine(package)
    for function in map(package.function, package.functions):
        for feature in (*function.inputs.values(), *function.outputs.values()):
            if feature.kind != "array":
                raise ToolError(
                    f"{package.name} has the {feature.kind} {feature.name!r}, and only arrays are "
                    "translated; convert its source with tensors in and out"
                )


def _require_fit_for_engine(package: Package) -> None:
    if (interface := package.metadata[metadata.INTERFACE]) != "stateful":
        raise ToolError(
            f"{package.name} has the interface {interface}, which Apple's dynamic engine cannot "
            "call; export the model with --interface stateful"
        )
    if not (package.bundle and package.bundle.tokenizer_dir):
        raise ToolError(
            f"{package.name} is a language model, and Apple's engine needs its tokenizer; "
            "give the bundle folder that holds both"
        )
    function, about = package.function(), package.bundle.metadata
    family = about.get("architecture", "this model")
    inputs, states = {*function.inputs}, {*function.states}
    fits = states >= {*engine.CACHES} and len(states) <= engine.MOST_STATES
    if inputs != {engine.SOURCE_IDS, engine.SOURCE_MASK} or not fits:
        raise ToolError(
            f"{package.name} takes {', '.join(sorted(inputs | states))}, which Apple's dynamic "
            "engine cannot supply; export the model again"
        )
    query = function.inputs[engine.SOURCE_IDS].largest(-1) or engine.LONGEST_CALL
    context = function.inputs[engine.SOURCE_MASK].largest(-1) or engine.LONGEST_CALL
    if query < min(context, engine.LONGEST_CALL):
        raise ToolError(
            f"{family} takes at most {query} tokens a call, and Apple's dynamic engine sends up "
            f"to {engine.LONGEST_CALL:,}; keep this model on Core ML"
        )
    if lacking := about.get(swift.LACKS):
        raise ToolError(
            f"Apple's engine reads tokenizers with swift-transformers, which lacks {lacking}; "
            "keep this model on Core ML"
        )
    if switch := about.get("rope_switch_length"):
        raise ToolError(
            f"{family} has LongRoPE, which needs the text fed again once it passes {switch} "
            f"tokens. Apple's dynamic engine does not do that; export it with --context {switch}"
        )
