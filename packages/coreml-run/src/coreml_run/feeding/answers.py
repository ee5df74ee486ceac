"""A language model's logits on the answers of chats, with a shared prompt run once."""

from collections.abc import Iterable, Iterator, Sequence

from ckpt_run.measuring.scoring import scored, siblings
from coreml_run.engine.runner import Runner
from coreml_run.feeding.session import Session
from coreml_run.mlpackage.graph import Array
from manifest_common.artifacts.rows import Row


def answer_logits(model: Runner, rows: Sequence[Row], steps: int) -> Iterator[Iterator[Array]]:
    """Each row's slabs, which must be read before the next row is asked for.

    Of the rows that share a prompt, the first takes its last `steps` tokens one at a time.
    """
    session = Session(model)
    layout = session.layout
    for family in siblings(rows):
        session.reset()
        shared = family.shared if layout.is_stateful else 0
        if shared:
            session.logits(rows[family.numbers[0]].unpadded().input_ids[:shared], skip=shared)
        session.mark()
        for number in family.numbers:
            session.rewind(shared)
            is_decoded = layout.is_stateful and number == family.numbers[0]
            yield _row_logits(session, rows[number], steps if is_decoded else 0)


def _row_logits(session: Session, row: Row, steps: int) -> Iterator[Array]:
    """`session` holds a start of the row's prompt."""
    ids, wanted = row.unpadded().input_ids, scored(row)
    if not wanted.any():
        return
    first, end = int(wanted.argmax()), len(ids) - int(wanted[::-1].argmax())
    prefill = max(end - steps, first + 1)
    start = session.position
    yield from _only(session.logits(ids[start:prefill], skip=first - start), wanted[first:])
    for at in range(prefill, end):
        yield from _only(session.logits([ids[at]]), wanted[at:])


def _only(slabs: Iterable[Array], wanted: Array) -> Iterator[Array]:
    for slab in slabs:
        keep, wanted = wanted[: len(slab)], wanted[len(slab) :]
        if keep.any():
            yield slab[keep]
