"""What a caller can choose. Importing this loads no framework."""

import math
import re
from dataclasses import dataclass
from typing import Literal, get_args

from ckpt_run.limits import Limit, TotalLimits
from manifest_common import ToolError, UsageError
from manifest_common.disk.sizes import parse_size

Interface = Literal["stateful", "swift-transformers", "logits", "anemll"]
Logits = Literal["all", "last"]
Weights = Literal["fp16", "int8", "int4", "palette"]
Backend = Literal["torch", "coreml"]
ComputeUnits = Literal["auto", "all", "cpu-only", "cpu-and-gpu", "cpu-and-ne"]

DEFAULT_CONTEXT = {"stateful": 2048, "swift-transformers": 2048, "logits": 512, "anemll": 512}
DEFAULT_GROUP_SIZE = 32
DEFAULT_MAX_KL = {"fp16": 0.005, "int8": 0.05, "int4": 0.75}
DEFAULT_NEW_TOKENS = 128
DEFAULT_CHAT_TOKENS = 512
MIN_CONTEXT = 4  # swift-transformers stops on a narrower range of query lengths
MAX_CONTEXT = 2**20

_NAME = re.compile(r"\w[\w .-]{0,99}")


@dataclass(frozen=True)
class ExportOptions:
    """The flags of ``export``, under the same names. None stands for the documented default."""

    interface: Interface = "stateful"
    context: int | None = None
    weights: Weights | None = None
    embedding_weights: Weights | None = None
    group_size: int | None = None
    name: str | None = None
    model_id: str | None = None
    runtime: str = "coreml"
    zip: bool = False
    compile: bool = True
    verify: bool = True
    verify_tokens: int | None = None
    max_kl: float | None = None
    backend: Backend = "torch"
    compute_units: ComputeUnits = "auto"
    max_total_kl: Limit = None
    logits: Logits = "all"
    chunks: int | None = None
    max_bytes: int | str | None = None
    decompose_attention: bool = False

    @property
    def byte_limit(self) -> int | None:
        return None if self.max_bytes is None else parse_size(str(self.max_bytes))

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_bytes", self.byte_limit)
        _choice("--interface", self.interface, Interface)
        _choice("--logits", self.logits, Logits)
        if self.logits == "last" and self.interface != "stateful":
            raise UsageError(
                f"--logits last is for --interface stateful; the outputs of {self.interface} "
                "are fixed by what calls it"
            )
        _choice("--weights", self.weights or "fp16", Weights)
        _choice("--embedding-weights", self.embedding_weights or "fp16", Weights)
        _choice("--backend", self.backend, Backend)
        _choice("--compute-units", self.compute_units, ComputeUnits)
        _within("--context", self.context, MIN_CONTEXT, MAX_CONTEXT)
        _within("--chunks", self.chunks, 1, 99)
        if self.chunks is not None and self.interface != "anemll":
            raise UsageError("--chunks is for --interface anemll")
        _within("--group-size", self.group_size, 2)
        _within("--verify-tokens", self.verify_tokens, MIN_CONTEXT)
        _within("--max-kl", self.max_kl, 0)
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise UsageError("--name takes up to 100 letters, digits, spaces, '.', '-' and '_'")
        for flag, text in (("--model-id", self.model_id), ("--runtime", self.runtime)):
            if text is not None and not (text.strip() and text.isprintable()):
                raise UsageError(f"{flag} takes printable text, not {text!r}")
        if not self.verify and (self.max_kl, self.verify_tokens, self.backend) != (
            None,
            None,
            "torch",
        ):
            raise UsageError(
                "--max-kl, --verify-tokens and --backend have no effect with --no-verify"
            )
        if TotalLimits.parse(self.max_total_kl).named and not self.verify:
            raise ToolError("--max-total-kl sets a limit on the total, which --no-verify skips")


@dataclass(frozen=True)
class Sampling:
    """How tokens are picked. None is the model's own setting. Temperature 0 is greedy."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _within("--max-new-tokens", self.max_new_tokens, 1)
        _within("--temperature", self.temperature, 0)
        _within("--top-k", self.top_k, 1)
        _within("--top-p", self.top_p, 0, 1)
        _within("--seed", self.seed, 0)


def _choice(flag: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise UsageError(f"{flag} is one of {', '.join(get_args(choices))}, not {value!r}")


def _within(flag: str, value: float | None, least: float, most: float = math.inf) -> None:
    if value is not None and not (least <= value <= most and value != math.inf):
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise UsageError(f"{flag} must be {bounds}, not {value}")
