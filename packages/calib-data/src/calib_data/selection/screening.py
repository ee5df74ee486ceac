"""The filters that a record must pass to enter the sample."""

import threading
from collections.abc import Sequence

from calib_data.options import Options
from calib_data.selection.exclusion import Exclusions, ids_digest, subjects
from calib_data.selection.packing import Packer
from calib_data.selection.scanning import Entry, repeats_freely
from calib_data.tally import NO_ANSWER, Tally
from calib_data.tokens.encoding import Encoded, Encoder
from ckpt_run.records.chats import Chat
from ckpt_run.records.errors import BadRow
from ckpt_run.records.recognition import Record
from ckpt_run.row_marks import TRUNCATED

# A stratum is present in a packed set once it has about a sentence there.
_LEAST_TOKENS = 32
_LONG_BYTES = 1 << 16


class TokenScreen:
    """Filters that need a record's tokens."""

    def __init__(
        self,
        encoder: Encoder,
        packer: Packer | None,
        exclusions: Exclusions,
        options: Options,
        tally: Tally,
    ) -> None:
        self._encoder, self._packer, self._exclusions = encoder, packer, exclusions
        self._options, self._tally = options, tally
        self._rows: set[bytes] = set()
        self._counting = threading.Lock()  # two batches may be prepared at once
        self.least_share = _LEAST_TOKENS if packer else 1
        self.largest_step = packer.span if packer else 1

    def prepare(self, entries: Sequence[Entry]) -> None:
        new = [entry for entry in entries if entry.encoded is None]
        with self._counting:
            self._tally.tokenized += len(new)
        for entry, encoded in zip(new, self._encoder.encode([e.record for e in new]), strict=True):
            entry.encoded = encoded

    def admit(self, entry: Entry) -> bool:
        if isinstance(entry.encoded, BadRow):
            self._tally.invalid(entry.where, entry.encoded)
            return False
        reason = self._reason(entry, entry.tokens)
        if reason:
            self._tally.dropped[reason] += 1
        elif (record := entry.record).size > _LONG_BYTES:  # its text is needed no more
            known_by = subjects(record) if self._options.holdout else set()
            line = record.line and record.line._replace(text="")
            entry.record = Record("", record.digest, record.size, line=line, subjects=known_by)
        return reason is None

    def _reason(self, entry: Entry, tokens: Encoded) -> str | None:
        if self._exclusions.has_record(entry.record) or self._exclusions.has_ids(tokens.ids):
            return "excluded"
        text = entry.record.content if self._packer and self._exclusions.holds_ids else None
        if isinstance(text, str) and self._exclusions.has_ids(self._encoder.unpacked_ids(text)):
            return "excluded"
        if tokens.needs:
            self._tally.marks.add(TRUNCATED)
            self._tally.length_needed = max(self._tally.length_needed, tokens.needs)
            return NO_ANSWER
        self._tally.answered += bool(tokens.answers)
        if tokens.real < self._options.min_length:
            return "too_short"
        if not (self._options.keep_duplicates or repeats_freely(entry, self._options)):
            # Records that differ only in case, or only past the cut, give the same row.
            digest = ids_digest(tokens.ids)
            if digest in self._rows:
                if tokens.trimmed:  # the row that stands for it may itself be whole
                    self._tally.marks.add(TRUNCATED)
                return "duplicate_tokens"
            self._rows.add(digest)
        return None

    def release(self, entry: Entry) -> None:
        self._rows.discard(ids_digest(entry.tokens.ids))

    def worth(self, entry: Entry) -> int:
        return self._packer.worth(entry) if self._packer else 1


class ChatScreen:
    """For conversations that a processor will tokenize later."""

    least_share = largest_step = 1

    def __init__(self, exclusions: Exclusions, tally: Tally) -> None:
        self._exclusions, self._tally = exclusions, tally

    def prepare(self, entries: Sequence[Entry]) -> None:
        pass

    def admit(self, entry: Entry) -> bool:
        if not isinstance(entry.record.content, Chat):
            self._tally.invalid(entry.where, BadRow("token ids cannot become a conversation"))
            return False
        if self._exclusions.has_record(entry.record):
            self._tally.dropped["excluded"] += 1
            return False
        return True

    def release(self, entry: Entry) -> None:
        pass

    def worth(self, entry: Entry) -> int:
        return 1
