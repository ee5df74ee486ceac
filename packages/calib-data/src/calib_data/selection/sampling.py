"""Draw a seeded sample in one pass and in bounded memory.

Each record's key is a hash of the seed and its content, and the sample is the usable records with
the smallest keys. Records wait in a pool per stratum. When too many wait, each pool checks them in
key order until it has enough, drops the others and from then on turns larger keys away unseen. So
few records are ever tokenized, and no filter can leave the sample short.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from calib_data.options import Options
from calib_data.selection.allocation import apportion
from calib_data.selection.scanning import Entry, repeats_freely
from calib_data.tally import Tally
from manifest_common import ToolError

MAX_STRATA = 10_000
_WAITING_RECORDS = 8192
_WAITING_BYTES = 8 << 20
_BATCH_RECORDS = 2048
_BATCH_BYTES = 1 << 20
_SPARE = 8  # records that a pool keeps beyond twice its share, in case its share grows


class Screen(Protocol):
    """Decides which records are usable, and what each is worth: one row, or its tokens."""

    least_share: int
    largest_step: int

    def prepare(self, entries: Sequence[Entry]) -> None:
        """Do the work that is faster in a batch."""

    def admit(self, entry: Entry) -> bool:
        """Whether the record is usable. If not, the reason is counted."""

    def release(self, entry: Entry) -> None:
        """Forget a record that was admitted and is no longer held."""

    def worth(self, entry: Entry) -> int: ...


@dataclass(eq=False)
class Pool:
    group: int
    stratum: str
    population: int = 0
    limit: bytes | None = None  # the largest key still wanted
    entries: list[Entry] = field(default_factory=list)


Draw = list[tuple[list[Entry], int]]  # per pool: records in key order, and how much to use of them


class Sampler:
    """`demand` is the total worth that will be drawn, or None to keep every record."""

    def __init__(
        self,
        options: Options,
        weights: Sequence[float] | None,
        screen: Screen,
        tally: Tally,
        demand: int | None,
    ) -> None:
        self._options, self._weights, self._screen, self._tally = options, weights, screen, tally
        self._demand = demand
        self._seeded = hashlib.blake2b(str(options.seed).encode() + b":", digest_size=12)
        self._pools: dict[tuple[int, str], Pool] = {}
        self._held: set[bytes] = set()
        self._admitted: set[Entry] = set()

    @property
    def pools(self) -> list[Pool]:
        """In a seeded order, so that no stratum wins every tie."""
        return sorted(self._pools.values(), key=lambda p: (p.group, self._key(p.stratum.encode())))

    def fill(self, entries: Iterable[Entry]) -> None:
        waiting = waiting_bytes = kept = 0
        for entry in entries:
            pool = self._pool(entry)
            pool.population += 1
            identity = entry.record.digest
            if self._options.keep_duplicates or repeats_freely(entry, self._options):
                identity = entry.position.to_bytes(8)
            entry.key = self._key(identity)
            if entry.key in self._held:
                self._tally.dropped["duplicate"] += 1
            elif pool.limit is None or entry.key < pool.limit:
                self._held.add(entry.key)
                pool.entries.append(entry)
                waiting += 1
                waiting_bytes += entry.record.size
                full = waiting > max(_WAITING_RECORDS, kept) or waiting_bytes > _WAITING_BYTES
                if full and self._demand is not None:
                    self._prune(self._demand)
                    waiting, waiting_bytes, kept = 0, 0, len(self._held)

    def draw(self, total: int, *, leave_one: bool = False) -> Draw:
        """Take `total` worth of records out of the pools, or all they have."""
        drawn = []
        for pool, share in self._shares(total, leave_one).items():
            taken = self._usable(pool, share)
            del pool.entries[: len(taken)]
            drawn.append((taken, share))
        return drawn

    def discard(self, unwanted: Callable[[Entry], bool]) -> int:
        """Take records out of the pools for good, and count them."""
        before = sum(len(pool.entries) for pool in self._pools.values())
        for pool in self._pools.values():
            pool.entries = [entry for entry in pool.entries if not unwanted(entry)]
        return before - sum(len(pool.entries) for pool in self._pools.values())

    def drain(self, progress: Callable[[list[list[Entry]]], Iterable[list[Entry]]]) -> list[Entry]:
        """Take every usable record that is left, in the order read."""
        left = sorted((e for pool in self.pools for e in pool.entries), key=lambda e: e.position)
        batches, at = [], 0
        while at < len(left):
            batches.append(_batch(left, at, _BATCH_RECORDS))
            at += len(batches[-1])
        usable: list[Entry] = []
        # The tokenizer frees the interpreter, so one batch's Python work hides behind another's.
        workers = ThreadPoolExecutor(2)
        try:
            prepared = workers.map(self._screen.prepare, batches)
            for batch, _ in zip(progress(batches), prepared, strict=True):
                usable += filter(self._admit, batch)
        finally:
            workers.shutdown(cancel_futures=True)
        return usable

    def _key(self, data: bytes) -> bytes:
        hasher = self._seeded.copy()
        hasher.update(data)
        return hasher.digest()

    def _pool(self, entry: Entry) -> Pool:
        group = entry.source if self._weights else 0
        name = group, entry.stratum
        if (pool := self._pools.get(name)) is None:
            if len(self._pools) == MAX_STRATA:
                raise ToolError(
                    f"{entry.where}: --stratify has met over {MAX_STRATA:,} strata; "
                    "name columns that hold categories, not ids or text"
                )
            pool = self._pools[name] = Pool(*name)
        return pool

    def _prune(self, demand: int) -> None:
        for pool, share in self._shares(demand).items():
            enough = 2 * share + _SPARE * self._screen.least_share
            kept = self._usable(pool, enough)
            if surplus := pool.entries[len(kept) :]:
                pool.entries, pool.limit = kept, kept[-1].key
                for entry in surplus:
                    self._held.remove(entry.key)
                    if entry in self._admitted:
                        self._admitted.remove(entry)
                        self._screen.release(entry)

    def _shares(self, total: int, leave_one: bool = False) -> dict[Pool, int]:
        """Share out `total`, handing what a pool cannot supply to the others."""
        pools = self.pools
        caps = dict.fromkeys(pools, total)
        while True:
            shares = self._apportion(total, pools, caps)
            short = {}
            for pool, share in shares.items():
                spare = self._screen.largest_step if leave_one and share else 0
                worths = [self._screen.worth(e) for e in self._usable(pool, share + spare)]
                supply = sum(worths[:-1]) if spare else sum(worths)
                if supply < share:
                    short[pool] = supply
            if not short:
                return shares
            caps |= short

    def _apportion(self, total: int, pools: list[Pool], caps: dict[Pool, int]) -> dict[Pool, int]:
        groups: dict[int, list[Pool]] = defaultdict(list)
        for pool in pools:
            groups[pool.group].append(pool)
        least = self._screen.least_share
        weights = [self._weights[group] if self._weights else 1.0 for group in groups]
        room = [sum(caps[pool] for pool in members) for members in groups.values()]
        shares: dict[Pool, int] = {}
        for members, amount in zip(
            groups.values(), apportion(total, weights, room, least), strict=True
        ):
            sizes, limits = [p.population for p in members], [caps[p] for p in members]
            shares.update(zip(members, apportion(amount, sizes, limits, least), strict=True))
        return shares

    def _usable(self, pool: Pool, amount: int) -> list[Entry]:
        """The pool's first usable records that are worth `amount`. Unusable ones are removed."""
        if not amount:
            return []
        entries = pool.entries
        entries.sort(key=lambda entry: entry.key)
        usable: list[Entry] = []
        worth = at = prepared = 0
        while worth < amount and at < len(entries):
            entry = entries[at]
            if at >= prepared and entry not in self._admitted:
                each = worth / at if worth else self._screen.largest_step / (at + 1)
                still_needed = math.ceil((amount - worth) / each)
                batch = _batch(entries, at, min(still_needed, _BATCH_RECORDS))
                self._screen.prepare([e for e in batch if e not in self._admitted])
                prepared = at + len(batch)
            at += 1
            if self._admit(entry):
                usable.append(entry)
                # Capped, so that a few long documents cannot fill the whole sample.
                worth += min(self._screen.worth(entry), self._screen.largest_step)
        entries[:at] = usable
        return usable

    def _admit(self, entry: Entry) -> bool:
        if entry not in self._admitted:
            if not self._screen.admit(entry):
                self._held.remove(entry.key)
                return False
            self._admitted.add(entry)
        return True


def _batch(entries: list[Entry], start: int, count: int) -> list[Entry]:
    batch, size = [], 0
    for entry in entries[start : start + count]:
        batch.append(entry)
        size += entry.record.size
        if size > _BATCH_BYTES:
            break
    return batch
