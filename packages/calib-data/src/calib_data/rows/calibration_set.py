"""A finished calibration set, in the shapes that its consumers want."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calib_data.options import Side
from ckpt_run.records.token_ids import IdArray
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import UsageError


@dataclass(frozen=True)
class TokenRow:
    ids: IdArray
    type_ids: IdArray | None = None
    labelled: dict[str, Any] | None = None
    answers: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, repr=False, eq=False)
class CalibrationSet:
    """Rows of token ids. Iterating gives dicts of lists, as in JSON Lines but for the marks.

    `results` is what a manifest records: counts and hashes.
    """

    rows: Sequence[TokenRow]
    tokenizer: ModelTokenizer
    seq_len: int
    padding_side: Side
    padded: bool
    packed: bool
    results: dict[str, Any]
    holdout: "CalibrationSet | None" = None

    def __repr__(self) -> str:
        return f"<CalibrationSet of {len(self):,} rows, up to {self.seq_len:,} tokens each>"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        lists = {name: array.tolist() for name, array in self.row_arrays(row).items()}
        return lists | (row.labelled or {})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    @property
    def labels(self) -> list[Any]:
        """One for each row under `label_column`, and otherwise none."""
        return [row.labelled["label"] for row in self.rows if row.labelled]

    def row_arrays(self, row: TokenRow) -> dict[str, IdArray]:
        batch = self._stack([row], self.seq_len if self.padded else len(row.ids))
        return {name: array[0] for name, array in batch.items()}

    def arrays(self) -> dict[str, IdArray]:
        """All rows as int32 arrays of shape `[rows, seq_len]`."""
        return self._stack(self.rows, self.seq_len)

    def answer_spans(self) -> IdArray:
        """`[rows, answers, 2]` starts and stops. Empty spans fill it, so that it has a shape."""
        most = max(len(row.answers) for row in self.rows)
        spans = np.zeros((len(self), max(most, 1), 2), np.int32)
        for at, row in enumerate(self.rows):
            spans[at, : len(row.answers)] = np.reshape(row.answers, (-1, 2))
        return spans

    def batches(
        self, size: int, tensors: Literal["numpy", "torch"] = "numpy"
    ) -> list[dict[str, Any]]:
        """Batches padded to their longest row, or to `seq_len` under `pad=True`.

        numpy arrays are int32. torch tensors are int64, which its losses require.
        """
        if size < 1 or tensors not in ("numpy", "torch"):
            raise UsageError("batches takes a size from 1, and tensors='numpy' or 'torch'")
        groups = (self.rows[start : start + size] for start in range(0, len(self), size))
        batches = [
            self._stack(rows, self.seq_len if self.padded else max(len(row.ids) for row in rows))
            for rows in groups
        ]
        if tensors == "numpy":
            return batches
        import torch

        return [
            {name: torch.from_numpy(a).long() for name, a in batch.items()} for batch in batches
        ]

    def text(self, index: int) -> str:
        """One row decoded, with its special tokens."""
        return self.tokenizer.decode(self.rows[index].ids.tolist())

    def _stack(self, rows: Sequence[TokenRow], width: int) -> dict[str, IdArray]:
        ids = np.full((len(rows), width), self.tokenizer.pad_id, np.int32)
        mask, types = np.zeros_like(ids), np.zeros_like(ids)
        for at, row in enumerate(rows):
            length = len(row.ids)
            span = slice(width - length, width) if self.padding_side == "left" else slice(length)
            ids[at, span], mask[at, span] = row.ids, 1
            if row.type_ids is not None:
                types[at, span] = row.type_ids
        arrays = {"input_ids": ids, "attention_mask": mask}
        return arrays | {"token_type_ids": types} if self.tokenizer.makes_type_ids else arrays
