"""A saved bundle as a function from a text's tokens to the scores of the next one."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.running.following import shared_length
from coreml_export_llm.source import decoding
from manifest_common import ToolError
from manifest_common.disk.json_types import wrong_type

_METADATA = {
    "sequence_length": int,
    "vocab_size": int,
    "logits_width": int,
    "eos_token_ids": [int],
    "rope_switch_length": int,
    "generation": dict,
}
_OPTIONAL = ("rope_switch_length", "generation")


def read_settings(metadata: Mapping[str, Any], where: str) -> decoding.Settings:
    """The bundle's decoding settings, once all that generation reads is known to be sound."""
    for key, kind in _METADATA.items():
        if (value := metadata.get(key)) is None and key in _OPTIONAL:
            continue
        if (
            value is None
            or wrong_type({key: value}, _METADATA)
            or (kind is int and value < 1)
            or (kind == [int] and not all(0 <= i < metadata["logits_width"] for i in value))
        ):
            raise ToolError(f"{where} has no valid {key}; export it again")
    given = metadata.get("generation") or {}
    if unknown := sorted(given.keys() - {*decoding.APPLIED, *decoding.REFUSED}):
        raise ToolError(
            f"{where} has the unknown decoding setting {unknown[0]!r}; upgrade this tool"
        )
    settings = decoding.checked(given, metadata["logits_width"], where)
    if refused := decoding.refused(settings):
        raise ToolError(
            f"the model is meant to be decoded with {refused[0]}, which this tool cannot do; "
            f"to go without it, remove it from the model's {decoding.FILE} and export again"
        )
    return settings


class Stepper:
    """Feeds a session only what its cache lacks. ``fed`` counts the tokens that it has run."""

    def __init__(self, session: Any, metadata: Mapping[str, Any]) -> None:
        self._session, self._metadata = session, metadata
        self.fed = 0

    def start(self, prompt: list[int], lasting: int) -> NDArray[Any]:
        """``scores``, for a prompt whose first ``lasting`` tokens will begin the next one too."""
        session = self._session
        if session.running_states and shared_length(session.tokens, prompt) < lasting < len(prompt):
            self._feed(prompt[:lasting])
            session.mark()
        return self.scores(prompt)

    def scores(self, ids: list[int]) -> NDArray[Any]:
        logits, metadata = np.array(self._feed(ids)), self._metadata
        if len(logits) != metadata["logits_width"]:
            raise ToolError("metadata.json has no valid logits_width; export it again")
        # A table may have rows that are no token. A model's own settings are followed exactly as
        # transformers follows them, and it leaves those rows in.
        if not metadata.get("generation"):
            logits[metadata["vocab_size"] :] = -np.inf
        if np.isnan(logits).any() or not np.isfinite(logits.max()):
            raise ToolError("the package gave NaN or infinity; export with --calib rows like this")
        return logits

    def _feed(self, ids: list[int]) -> Any:
        session, switch = self._session, self._metadata.get("rope_switch_length")
        if switch and (session.position > switch) != (len(ids) > switch):
            session.reset()  # the cached keys were turned by LongRoPE's other frequencies
        if (shared := shared_length(session.tokens, ids[:-1])) < session.position:
            session.rewind(shared)
        start = session.position
        self.fed += len(ids) - (start if session.layout.is_stateful else 0)
        try:
            (last,) = deque(session.slabs(ids[start:]), maxlen=1)
        except BaseException:  # as Ctrl-C does, it may have left some layers written
            session.rewind(start)
            raise
        return last[-1]
