"""Decide everything about an export from headers and options, before any slow work."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import coreml_run
from ckpt_run.device_memory import DeviceMemory, Widths, device_memory
from ckpt_run.format.metadata import has_info, read_info
from ckpt_run.model.opening import open_model
from ckpt_run.resources import Needs, compared_states_bytes
from ckpt_run.tokenizer.bundling import bytes_beside_package, refuse_foreign_tokens, tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer, SpecialIds
from coreml_export_llm.network.measuring import list_weights
from coreml_export_llm.options import DEFAULT_MAX_KL, ExportOptions
from coreml_export_llm.program import memory
from coreml_export_llm.program.assembly import Program
from coreml_export_llm.program.compression import Format, Policy
from coreml_export_llm.program.engine_formats import require_engine_formats
from coreml_export_llm.program.interfaces import Signature, choose_signature
from coreml_export_llm.source import decoding, samples
from coreml_export_llm.source.architecture import Architecture, read_architecture
from coreml_export_llm.source.client_tokenizer import client_files
from coreml_export_llm.source.tensors import ModuleWeight, Tensors, Tiered
from coreml_run.publishing import swift
from manifest_common import Checkpoint, ToolError, UsageError
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.sizes import format_size
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

_CLIENT_CONTEXT = 256
_PART_BYTES = 1500  # a further package's manifest and metadata


@dataclass(frozen=True)
class ExportPlan:
    """``formats`` lists every matrix of the model, with the format that it takes."""

    checkpoint: Checkpoint
    arch: Architecture
    tensors: Tensors
    signature: Signature
    policy: Policy
    tokenizer: ModelTokenizer
    special: SpecialIds
    settings: decoding.Settings
    formats: Mapping[ModuleWeight, Format]
    fitted_download: int | None  # the size of zip that the checkpoint was made for

    @property
    def is_split(self) -> bool:
        """Into ANEMLL's parts, for the Neural Engine."""
        return self.signature.interface == "anemll"

    @property
    def opset(self) -> int:
        kinds = {self.policy.weights, *(self.formats[m].kind for m in self.tensors.tables)}
        return 18 if self.signature.states or kinds - {"fp16", "int8"} else 17

    @property
    def parameters(self) -> int:
        matrices = sum(m.shape[0] * m.shape[1] for m in self.formats)
        return matrices + sum(info.numel for info in self.tensors.arrays.values())

    @property
    def matrix_formats(self) -> dict[str, int]:
        return dict(sorted(Counter(target.kind for target in self.formats.values()).items()))

    @property
    def default_max_kl(self) -> float:
        """Integers carried over from the checkpoint are in the reference too, so lose nothing."""
        rounded = (target.kind for target in self.formats.values() if not target.exact)
        return max(DEFAULT_MAX_KL[kind] for kind in ("fp16", *rounded))

    @cached_property
    def side_files(self) -> dict[str, bytes]:
        """The tokenizer's files, by name."""
        if self.is_split:
            return client_files(self.tokenizer, self.special.eos)
        return tokenizer_files(self.tokenizer)

    @property
    def _side_bytes(self) -> int:
        code = 0 if self.is_split else swift.package_bytes()  # ANEMLL has its own Swift
        return bytes_beside_package(self.tokenizer, self.side_files, code)

    def layer_bytes(self, index: int) -> int:
        """Of one layer's matrices."""
        start = f"{self.tensors.prefix}{self.arch.family.names.layers}.{index}."
        return sum(f.least_bytes(m) for m, f in self.formats.items() if m.name.startswith(start))

    @property
    def least_bytes(self) -> int:
        """``bundle_bytes`` without the graph and its small constants, which only building shows."""
        matrices = list(self.formats)
        if self.is_split and self.tensors.head == self.tensors.table:
            matrices.append(self.tensors.head)  # each of two parts holds it
        stored = sum(self.formats[matrix].least_bytes(matrix) for matrix in matrices)
        return stored + self._side_bytes

    def bundle_bytes(self, program: Program) -> int:
        """A bound, a few kilobytes above the folder as it is before compiling."""
        parts = _PART_BYTES * (len(program.files) - 1)
        return program.size + parts + self._side_bytes

    def on_device(self, program: Program) -> DeviceMemory:
        arch, signature, head = self.arch, self.signature, self.tensors.head
        capped = bool(arch.logit_cap)
        kept = head.tiers if isinstance(head, Tiered) and self.formats[head].exact else []
        return device_memory(
            Widths(arch.vocab, arch.hidden, arch.shared_mlp, arch.heads, arch.head_dim, capped),
            signature.largest_call,
            package_bytes=program.size,
            parameters=self.parameters,
            cache_bytes=signature.state_bytes(*signature.states),
            tiered_head=len(kept) > 1 or any(tier.scale_after is not None for tier in kept),
            chunk_bytes=sum(file.size for file in program.files[1:-1]),
        )

    def require_within(self, program: Program, limit: int | None) -> None:
        if limit is not None and (size := self.bundle_bytes(program)) > limit:
            kind = "palette --target neural-engine" if self.is_split else "blockwise"
            raise ToolError(
                f"the bundle needs {size:,} bytes ({format_size(size)}), "
                f"{program.size:,} of them for the package, and --max-bytes is {limit:,}; "
                "raise it, use smaller --weights, or fit the model with "
                f"`torchao-ckpt quantize --type {kind} --max-bytes SIZE`"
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

    def needs(
        self, bundle_bytes: int, options: ExportOptions, checked: list[list[int]], data: Rows | None
    ) -> Needs:
        """Of writing the bundle, and of checking it on ``checked``."""
        copies = 1
        if options.zip:
            copies += 1
        if options.compile and sys.platform == "darwin":
            copies += 1
        writing = Needs(copies * bundle_bytes, 0, memory.to_export(self.arch, self.signature))
        if not checked:
            return writing
        tokens = sum(map(len, checked)) + sum(sum(row.attention_mask) for row in data or ())
        states = compared_states_bytes(self.arch.hidden, tokens)
        return writing.then(Needs(0, states, self.verification_memory(checked, data)))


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


def make_plan(source: ModelSource, options: ExportOptions) -> ExportPlan:
    arch, signature = read_model(source, options)
    tokenizer, settings = ModelTokenizer(source), decoding.read_settings(source, arch.vocab)
    refuse_foreign_tokens(tokenizer)
    checkpoint = open_model(source)
    checkpoint.require_no_extra_weights()
    info = read_info(checkpoint.metadata) if has_info(checkpoint.metadata) else None
    if info and info.context:
        signature = choose_signature(arch, options, info.context)
    tensors = Tensors(checkpoint, arch)
    policy = Policy.choose(options, tensors)
    formats = {matrix: policy.format(matrix) for matrix in list_weights(arch, tensors)}
    special = tokenizer.special_ids(arch.vocab)
    download = info.max_download if info else None
    plan = ExportPlan(
        checkpoint,
        arch,
        tensors,
        signature,
        policy,
        tokenizer,
        special,
        settings,
        formats,
        download,
    )
    if plan.is_split:
        require_engine_formats(formats)
    policy.require_group_fits(formats)
    for notice in _notices(plan):
        console.note(notice)
    return plan


def _notices(plan: ExportPlan) -> Iterator[str]:
    if plan.is_split and plan.signature.context < _CLIENT_CONTEXT:
        yield (
            "ANEMLL's clients keep up to 200 tokens for the answer, so they need a --context "
            f"of {_CLIENT_CONTEXT} or more."
        )
    yield from plan.policy.notices(plan.formats)
    if plan.signature.interface == "logits" and plan.opset > 17:
        cause = "A palette" if "palette" in plan.matrix_formats else "int4"
        yield f"{cause} needs iOS 18 or macOS 15, so the package's target is raised from iOS 17."
    if refused := decoding.refused(plan.settings):
        yield f"The bundle records {refused[0]}, a way of decoding that `generate` refuses."
