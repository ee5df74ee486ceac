"""A checkpoint as a validated table of tensors, from safetensors headers alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manifest_common.artifacts.inputs import describe
from manifest_common.disk.files import StrPath
from manifest_common.disk.hashing import Digest
from manifest_common.disk.stamps import file_stamp
from manifest_common.errors import ToolError
from manifest_common.manifest import Input
from manifest_common.model.config import WEIGHTS_FIELD
from manifest_common.model.headers import Header, TensorInfo
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource, locate_model
from manifest_common.model.weight_files import WeightFiles


@dataclass(frozen=True)
class Checkpoint:
    """`headers` has one entry per weight file, by relative name. `config` is None if bare.

    `config` has no pointer to the weight files, so it is fit to be written beside other ones.
    """

    source: ModelSource
    config: dict[str, Any] | None
    headers: dict[str, Header]
    tensors: dict[str, TensorInfo]
    index: str | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """The `__metadata__` of all weight files together."""
        return {k: v for header in self.headers.values() for k, v in header.metadata.items()}

    @property
    def files(self) -> list[Path]:
        """Every file of the checkpoint: what to protect as `Output(inputs=...)`."""
        return [self.source.folder / name for name in self.names()]

    @property
    def is_pooled_decoder(self) -> bool:
        """Whether it is an embedder that still names the language model it was tuned from."""
        named = ((self.config or {}).get("architectures") or [""])[0]
        return (
            named.endswith(("ForCausalLM", "LMHeadModel"))
            and any(module["type"].endswith(".Pooling") for module in self.source.modules)
            and not any(name.startswith(("lm_head.", "embed_out.")) for name in self.tensors)
        )

    def names(self) -> list[str]:
        """Its files, relative to its folder."""
        index = [self.index] if self.index else []
        return [*self.headers, *self.source.side_files(), *index]

    def require_config(self) -> dict[str, Any]:
        if self.config is None:
            raise ToolError(f"{self.source.name} has no {CONFIG}; give the whole model folder")
        return self.config

    def require_no_extra_weights(self) -> None:
        """For a step that converts the model's own tensors alone, and so would drop a head."""
        if heads := self.source.heads():
            raise ToolError(
                f"{self.source.name}: {heads[0]} may hold a trained head, which the result would "
                "lack; save it as part of the model, or move it out of the folder to go without it"
            )

    def require_unchanged(self) -> None:
        """Call after the last read: weights replaced meanwhile would leave a mixed result."""
        for name, header in self.headers.items():
            path = self.source.folder / name
            if header.stamp and (not path.exists() or file_stamp(path) != header.stamp):
                raise ToolError(f"{path} changed while it was being read; run this again")

    def describe(self, role: str = "model", known: Mapping[str, Digest] | None = None) -> Input:
        """Record the checkpoint for a manifest. Reads each file whose digest is not `known`."""
        if self.source.file and self.config is None:
            digest = (known or {}).get(self.source.file.name)
            return describe(role, self.source.file, digest)
        if self.source.file and self._is_whole_folder():
            return replace(self.source, file=None).describe(role, self.names(), known)
        return self.source.describe(role, self.names(), known)

    def _is_whole_folder(self) -> bool:
        """Whether naming the folder gives these very files. Its manifest then applies."""
        try:
            return open_checkpoint(self.source.folder).names() == self.names()
        except ToolError:
            return False


def open_checkpoint(spec: StrPath | ModelSource, revision: str | None = None) -> Checkpoint:
    """Resolve a MODEL and validate its headers. For a Hub id this downloads the weights."""
    source = spec if isinstance(spec, ModelSource) else locate_model(spec, revision)
    weights = source.weights()
    if source.hub_id:
        source.fetch([*weights.files, *source.side_files()])
    return assemble(source, weights, {name: source.header(name) for name in weights.files})


def assemble(source: ModelSource, weights: WeightFiles, headers: dict[str, Header]) -> Checkpoint:
    """Join the files' headers into one table, and check it against the index."""
    listed = weights.listed
    tensors: dict[str, TensorInfo] = {}
    for file, header in headers.items():
        for name, tensor in header.tensors.items():
            if name in tensors:
                raise ToolError(
                    f"{source.name}: tensor {name} is in both {tensors[name].file.name} and {file}"
                )
            if listed and name not in listed:
                raise ToolError(
                    f"{source.name}: {file} holds {name}, which the index does not list"
                )
            tensors[name] = tensor
    for name, file in listed.items():
        if name not in headers[file].tensors:
            raise ToolError(f"{source.name}: the index puts {name} in {file}, which lacks it")
    if not tensors:
        raise ToolError(f"{source.name} holds no tensors")
    if config := source.read_json(CONFIG):
        config.pop(WEIGHTS_FIELD, None)
        if lora := next((name for name in tensors if ".lora_A." in name), None):
            raise ToolError(
                f"{source.name} holds an adapter's tensors, such as {lora}; save the adapter with "
                "peft's save_pretrained(), and give that folder to `ckpt-run merge`"
            )
    return Checkpoint(source, config, headers, tensors, weights.index)
