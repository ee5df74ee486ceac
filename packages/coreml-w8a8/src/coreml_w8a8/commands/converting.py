"""`convert`: a Hugging Face encoder becomes a checked package, alone or in a bundle."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_run.asking.flags import takes
from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.searching import Prompts
from ckpt_run.resources import Needs
from ckpt_run.step import Step
from coreml_run.mlpackage.layout import is_bundle_folder, is_package_folder
from coreml_run.publishing.names import bundle_name, model_id
from coreml_w8a8.bundle import description
from coreml_w8a8.commands.options import Convert
from coreml_w8a8.commands.totals import own_loss
from coreml_w8a8.encoders.conversion_plan import (
    EncoderPlan,
    parse_lengths,
    plan_encoder,
    require_all_used,
)
from coreml_w8a8.writing.artifacts import names_bundle
from manifest_common import Manifest, ToolError, UsageError, read_rows
from manifest_common.errors import require_extra
from manifest_common.model.source import locate_model

if TYPE_CHECKING:
    from ckpt_run.tokenizer.loading import ModelTokenizer


@takes(Convert)
def convert(asked: Convert) -> Manifest:
    """Write `model` as an ML Program of one length or several, and compare it with
    transformers. Quantized weights are carried as they are, and the others become float16.
    An `output` that does not end in `.mlpackage` is a bundle. The rows of `data`
    and `calib` show how much room its values need in float16.

    Raises `ToolError` for bad input, and `CheckFailed` if the package misses its limit.
    """
    bundled, lengths = names_bundle(asked.output), parse_lengths(asked.seq_len)
    require_extra(
        "coreml-w8a8", "convert", "convert", "transformers", "safetensors", "coreml_export_llm"
    )
    rows = None if asked.data is None else read_rows(asked.data, "evaluation")
    calibration = None if asked.calib is None else read_rows(asked.calib)
    given = [each for each in (calibration, rows) if each is not None]
    source = locate_model(asked.model, asked.revision)
    plan = _with_prompts(plan_encoder(source, asked.task, lengths, asked.target), asked)
    checkpoint, tokenizer = plan.checkpoint, _tokenizer(plan, bundled)
    fingerprint = tokenizer_fingerprint(source.folder)
    for each in given:
        each.require_model(facts.vocabulary(checkpoint.require_config()), fingerprint)

    kind, replaceable = (
        ("bundle", is_bundle_folder) if bundled else ("mlpackage", is_package_folder)
    )
    with Step(
        asked, checkpoint, calibration=[calibration], data=rows, kind=kind, folder=replaceable
    ) as step:
        step.read_checkpoint()
        from ckpt_run.measuring.reference import Reference
        from ckpt_run.measuring.vocabulary import cut_step
        from coreml_run import package_outputs
        from coreml_run.mlpackage.saving import save_spec
        from coreml_w8a8.bundle.contents import write_bundle
        from coreml_w8a8.commands.checking import check_conversion, check_rules
        from coreml_w8a8.encoders.probe_rows import probe_rows, rows_to_measure
        from coreml_w8a8.encoders.program import build_program

        reference = Reference(checkpoint, task=plan.task, pooling=plan.pooling)
        config = reference.model.config
        require_all_used(plan, reference.streamed.stored.shapes, reference.streamed.skeleton.target)
        Needs(2 * sum(p.numel() for p in reference.model.parameters())).require(step.path)
        if asked.verify:
            step.calibration.clear()  # they only show the room that is needed, and fit nothing
            step.expect_total(
                task=plan.task, pooling=plan.pooling, length=plan.lengths[-1], reference=reference
            )
        about, name = description.describe(plan, config, tokenizer), model_id(step.source)
        package = step.staging / f"{bundle_name(name)}.mlpackage" if bundled else step.staging
        probes = probe_rows(tokenizer, plan, config.vocab_size, config.pad_token_id)
        measured = rows_to_measure(plan, probes, given)
        file = build_program(plan, reference.streamed, measured)
        if plan.task == "embed":
            width = file.spec.description.output[0].type.multiArrayType.shape[-1]
            about |= description.describe_embedding(plan, width)
        # swift-transformers fetches a tokenizer by this id, and a cut model's is not there.
        hub_id = None if cut_step(step.source) else step.source.origin().hub_id
        metadata = description.package_metadata(about, fingerprint, hub_id)
        file.spec.description.metadata.userDefined.update(metadata)
        save_spec(file.spec, package, file.weights)
        del file

        step.results |= _results(plan, about) | {"total": {"skipped": "--no-verify was given"}}
        if asked.verify:
            step.results["fidelity"], step.checks = check_conversion(
                package, reference, rows or probes, asked.max_kl, asked.min_cosine
            )
            step.checks += [check_rules(package)] if plan.for_engine else []
            step.measure_total(package_outputs(package), own_loss(step.checks))
        if bundled and tokenizer:
            write_bundle(package, name, about, tokenizer, step.draft())
        step.libraries |= {"coreml-run", "coremltools", "torch", "transformers"}
        options = {
            "task": plan.task,
            "seq_len": list(plan.lengths) if plan.lengths[1:] else plan.lengths[0],
            "target": plan.target,
            "max_kl": asked.max_kl,
            "min_cosine": asked.min_cosine,
            "verify": asked.verify,
        }
        return step.finish(options)


def _with_prompts(plan: EncoderPlan, asked: Convert) -> EncoderPlan:
    if plan.task != "embed":
        asked.refuse("query_prompt", "passage_prompt", because="is for an embedder")
    prompts = Prompts(asked.query_prompt, asked.passage_prompt).saved_in(plan.prompts)
    # The default is one of the saved prompts, and changes with it.
    name = next((name for name, text in plan.prompts.items() if text == plan.text.prompt), "")
    default = plan.text.prompt and prompts.get(name, "")
    return replace(plan, prompts=prompts, text=replace(plan.text, prompt=default))


def _tokenizer(plan: EncoderPlan, needed: bool) -> ModelTokenizer | None:
    from ckpt_run.tokenizer.bundling import refuse_foreign_tokens
    from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
    from ckpt_run.tokenizer.plain_text import plain_text_settings

    try:
        tokenizer = ModelTokenizer(plan.checkpoint.source)
    except NoTokenizer as error:
        if needed:
            raise ToolError(f"{error}, or end -o in .mlpackage for the package alone") from None
        return None
    if needed:
        refuse_foreign_tokens(tokenizer)
    plain_text_settings(tokenizer)  # refuses a chat template that changes the texts
    if plan.lengths[0] < (least := tokenizer.pair.size + 2):
        raise UsageError(
            f"--seq-len {plan.lengths[0]} leaves no room for text beside the special tokens; "
            f"give {least} or more"
        )
    return tokenizer


def _results(plan: EncoderPlan, about: dict[str, Any]) -> dict[str, Any]:
    return {
        "model_type": about["architecture"],
        "inputs": plan.input_names,
        "output": plan.output_names[0],
        "outputs": plan.output_names,
        **{key: about[key] for key in ("weights", "minimum_os", "prompt", "prompts", "lower_case")},
        **(plan.pooling.describe() if plan.task == "embed" else {"labels": about["labels"]}),
    }
