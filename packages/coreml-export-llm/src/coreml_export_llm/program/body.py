"""A decoder without its head, for a program that another tool writes: an embedding model's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from coreml_export_llm.network.decoder import decode
from coreml_export_llm.network.measuring import measure_peaks
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.rescaling import choose_scales
from coreml_export_llm.network.sequence import Padded
from coreml_export_llm.program.assembly import new_graph
from coreml_export_llm.source.architecture import Architecture, read_architecture
from coreml_export_llm.source.tensors import Tensors
from manifest_common import Checkpoint, ToolError

if TYPE_CHECKING:
    from coreml_export_llm.program.mil_graph import MilGraph


class DecoderBody:
    """The layers of ``checkpoint`` in float16, for one program of at most ``length`` tokens.

    Activations are measured on ``probe_rows``, token ids without padding, and rescaled where
    float16 could not hold them. Matrices are read only when the package is written: pass
    ``weights`` and ``placed`` to ``program_to_spec``, and ``weights`` to ``save_spec``. A program
    that is itself built on a ``graph`` passes that.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        probe_rows: Iterable[list[int]],
        length: int,
        *,
        graph: MilGraph | None = None,
    ) -> None:
        arch = _read(checkpoint.require_config())
        if length > arch.max_positions:
            raise ToolError(
                f"{length} tokens are past the max_position_embeddings of {arch.max_positions}"
            )
        rows = [row for row in probe_rows if row]
        if not rows or not all(0 <= token < arch.vocab for row in rows for token in row):
            raise ToolError(f"probe_rows needs a row, and ids from 0 to {arch.vocab - 1}")
        tensors = Tensors(checkpoint, arch)
        graph = graph or new_graph(17, scope="decoder.")
        peaks = measure_peaks(arch, tensors, rows, length)
        self._scales = choose_scales(arch, peaks, graph.for_engine)
        tensors.require_all_used(head=False)
        self._net = Decoder(graph, arch, tensors)
        self._length = length
        self.width = arch.hidden
        self.weights, self.placed = graph.weights, graph.placed

    @staticmethod
    def check(config: Mapping[str, Any]) -> None:
        """Raise ``ToolError`` naming what in ``config.json`` cannot be built."""
        _read(config)

    def build(self, input_ids: Value, attention_mask: Value) -> Value:
        """Inside an open MIL function: int32 [1, S] twice, to the final norm's [1, S, width].

        S may be symbolic. Padding may be on either side, and its outputs mean nothing.
        """
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        return decode(self._net, Padded(self._net, inputs, self._length), self._scales)


def _read(config: Mapping[str, Any]) -> Architecture:
    arch = read_architecture(config, head=False)
    if arch.delta_layers:  # their chunks are laid out for one length
        raise ToolError("linear_attention in layer_types is not supported without a head")
    return arch
