"""Decide everything about an export from headers and options, before any slow work."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

import coreml_run
from ckpt_run.model.opening import open_model
from ckpt_run.resources import Needs, compared_states_bytes
from ckpt_run.tokenizer.bundling import bytes_beside_package, refuse_foreign_tokens, tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer, SpecialIds
from coreml_export_llm.network.batched import STATE
from coreml_export_llm.network.decoder import Scales
from coreml_export_llm.network.measuring import unscaled
from coreml_export_llm.options import DEFAULT_MAX_KL, ExportOptions
from coreml_export_llm.program import memory
from coreml_export_llm.program.assembly import Program, build_package
from coreml_export_llm.program.compression import Policy
from coreml_export_llm.program.interfaces import Signature, choose_signature
from coreml_export_llm.program.splitting import build_parts
from coreml_export_llm.source import decoding, samples
from coreml_export_llm.source.architecture import Architecture, read_architecture
from coreml_export_llm.source.client_tokenizer import client_files
from coreml_export_llm.source.tensors import Tensors
from manifest_common import Checkpoint, ToolError, UsageError, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.disk.sizes import format_size
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource, locate_model
from manifest_common.terminal import console

_CLIENT_CONTEXT = 256
_PART_BYTES = 1500  # a further package's manifest and metadata


@dataclass(frozen=True)
class Plan:
    """``program`` has no rescaling yet: that takes the weights, which planning does not read."""

    checkpoint: Checkpoint
    arch: Architecture
    tensors: Tensors
    signature: Signature
    policy: Policy
    tokenizer: ModelTokenizer
    special: SpecialIds
    settings: decoding.Settings
    program: Program

    @property
    def parameters(self) -> int:
        matrices = sum(m.shape[0] * m.shape[1] for m in self.tensors.matrices.values())
        return matrices + sum(info.numel for info in self.tensors.arrays.values())

    @property
    def matrix_formats(self) -> dict[str, int]:
        kinds = {c.matrix: c.target.kind for c in self.program.conversions}
        return dict(sorted(Counter(kinds.values()).items()))

    def rescaled(self, scales: list[Scales]) -> Plan:
        build = build_parts if self.program.meta else build_package
        program = build(self.arch, self.tensors, self.signature, self.policy, scales)
        return replace(self, program=program)

    @property
    def default_max_kl(self) -> float:
        """Integers carried over from the checkpoint are in the reference too, so lose nothing."""
        rounded = (c.target.kind for c in self.program.conversions if not c.target.exact)
        return max(DEFAULT_MAX_KL[kind] for kind in ("fp16", *rounded))

    @property
    def bundle_bytes(self) -> int:
        """A bound, a few kilobytes above the folder as it is before compiling."""
        parts = _PART_BYTES * (len(self.program.files) - 1)
        return self.program.size + parts + bytes_beside_package(self.tokenizer, self.side_files)

    @property
    def side_files(self) -> dict[str, bytes]:
        """The tokenizer's files, by name."""
        if self.program.meta:
            return client_files(self.tokenizer, self.special.eos)
        return tokenizer_files(self.tokenizer)

    def require_within(self, limit: int | None) -> None:
        if limit is not None and (size := self.bundle_bytes) > limit:
            target = " --target neural-engine" if self.program.meta else ""
            raise ToolError(
                f"the bundle needs {size:,} bytes ({format_size(size)}), "
                f"{self.program.size:,} of them for the package, and --max-bytes is {limit:,}; "
                "raise it, use smaller --weights, or fit the model with "
                f"`torchao-ckpt quantize --type palette{target} --max-bytes SIZE`"
            )

    def rows_to_check(self, tokens: int | None, data: Rows | None) -> list[list[int]]:
        if data is not None:
            data.require_model(self.arch.vocab, self.tokenizer.fingerprint)
        return samples.verification_rows(
            self.tokenizer.backend, self.arch, self.signature.context, tokens, data
        )

    def verification_memory(self, rows: list[list[int]], data: Rows | None) -> int:
        """The total takes whole rows of ``data``, up to the context."""
        lengths = chain(map(len, rows), (sum(row.attention_mask) for row in data or ()))
        longest = min(max(lengths), self.signature.context)
        return memory.to_verify(self.arch, self.signature, self.parameters, longest)

    def needs(self, options: ExportOptions, checked: list[list[int]], data: Rows | None) -> Needs:
        """Of writing the bundle, and of checking it on ``checked``."""
        copies = 1
        if options.zip:
            copies += 1
        if options.compile and sys.platform == "darwin":
            copies += 1
        writing = Needs(copies * self.bundle_bytes, 0, memory.to_export(self.arch, self.signature))
        if not checked:
            return writing
        tokens = sum(map(len, checked)) + sum(sum(row.attention_mask) for row in data or ())
        states = compared_states_bytes(self.arch.hidden, tokens)
        return writing.then(Needs(0, states, self.verification_memory(checked, data)))


@dataclass(frozen=True)
class Estimate:
    """What ``--dry-run`` prints. Sizes are bytes."""

    architecture: str
    interface: str
    context: int
    max_query_length: int
    minimum_os: str
    parameters: int
    matrices: dict[str, int]
    package_bytes: int
    kv_cache_bytes: int
    recurrent_state_bytes: int
    export_memory_bytes: int
    verification_memory_bytes: int
    chunks: int | None
    bundle_bytes: int
    disk_bytes: int
    temporary_bytes: int


def require_usable(options: ExportOptions, data: object) -> None:
    coreml_run.check_backend(options.backend, compute_units=options.compute_units)
    if data is not None and not options.verify:
        raise UsageError("--data has no effect with --no-verify")


def read_model(source: ModelSource, options: ExportOptions) -> tuple[Architecture, Signature]:
    """All that the config alone can refuse, so that it comes before a download of the weights."""
    config = source.require_config()
    try:
        arch = read_architecture(config)
    except ToolError as error:
        raise ToolError(f"{source.name}: {CONFIG}: {error}") from None
    signature = choose_signature(arch, options)
    if signature.fused_attention and options.compute_units == "cpu-only":
        raise UsageError(
            "fused attention is reported to crash Core ML on the CPU alone; "
            "add --decompose-attention, or use --compute-units cpu-and-gpu"
        )
    return arch, signature


def make_plan(source: ModelSource, options: ExportOptions) -> Plan:
    arch, signature = read_model(source, options)
    tokenizer, settings = ModelTokenizer(source), decoding.read_settings(source, arch.vocab)
    refuse_foreign_tokens(tokenizer)
    checkpoint = open_model(source)
    checkpoint.require_no_extra_weights()
    tensors = Tensors(checkpoint, arch)
    policy = Policy.choose(options, tensors)
    if signature.interface == "anemll":
        program = build_parts(arch, tensors, signature, policy, unscaled(arch))
        signature = replace(signature, chunks=len(program.files) - 2)
        if signature.context < _CLIENT_CONTEXT:
            console.note(
                f"ANEMLL's clients keep up to 200 tokens for the answer, so they need a --context "
                f"of {_CLIENT_CONTEXT} or more."
            )
    else:
        program = build_package(arch, tensors, signature, policy, unscaled(arch))
    formats = {conversion.matrix: conversion.target for conversion in program.conversions}
    policy.require_group_fits(formats)
    for notice in policy.notices(formats):
        console.note(notice)
    if signature.interface == "logits" and program.opset > 17:
        kinds = {target.kind for target in formats.values()}
        console.note(
            f"{'A palette' if 'palette' in kinds else 'int4'} needs iOS 18 or macOS 15, "
            "so the package's target is raised from iOS 17."
        )
    tensors.require_all_used()
    if refused := decoding.refused(settings):
        console.note(f"The bundle records {refused[0]}, a way of decoding that `generate` refuses.")
    return Plan(
        checkpoint,
        arch,
        tensors,
        signature,
        policy,
        tokenizer,
        tokenizer.special_ids(arch.vocab),
        settings,
        program,
    )


def estimate(
    model: StrPath,
    options: ExportOptions | None = None,
    *,
    revision: str | None = None,
    data: StrPath | None = None,
) -> Estimate:
    """The sizes and memory of an export, without writing anything."""
    options = options or ExportOptions()
    one_stdin(model, data)
    require_usable(options, data)
    rows = None if data is None else read_rows(data, "evaluation")
    plan = make_plan(locate_model(model, revision), options)
    plan.require_within(options.byte_limit)
    signature = plan.signature
    checked = plan.rows_to_check(options.verify_tokens, rows) if options.verify else []
    needs = plan.needs(options, checked, rows)
    return Estimate(
        architecture=plan.arch.model_type,
        interface=signature.interface,
        context=signature.context,
        max_query_length=signature.max_query,
        minimum_os=f"iOS{plan.program.opset}",
        parameters=plan.parameters,
        matrices=plan.matrix_formats,
        package_bytes=plan.program.size,
        kv_cache_bytes=signature.state_bytes("keyCache", "valueCache", STATE),
        recurrent_state_bytes=signature.state_bytes("convState", "recurrentState"),
        export_memory_bytes=memory.to_export(plan.arch, signature),
        verification_memory_bytes=plan.verification_memory(checked, rows) if checked else 0,
        chunks=signature.chunks,
        bundle_bytes=plan.bundle_bytes,
        disk_bytes=needs.disk_bytes,
        temporary_bytes=needs.temporary_bytes,
    )
