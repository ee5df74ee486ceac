"""What the written tokenizer does with the rows: those that it keeps, and those held out."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenizers import Tokenizer, decoders

from ckpt_prune.vocabulary.tokenizer_files import cut_tokenizer
from ckpt_prune.vocabulary.vocab_plan import VocabPlan
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.spelling import Speller
from manifest_common import Check, Row

_CHECKED_TOKENS = 2**17  # of each file, in evenly spaced rows


def check_tokenizer(
    plan: VocabPlan, written: ModelTokenizer, keep: Sequence[Sequence[Row]]
) -> list[Check]:
    """Each token has its planned id, and a text whose pieces all stay is split as before."""
    before, after = plan.tokenizer.backend, written.backend
    misplaced = sum(after.id_to_token(n) != before.id_to_token(o) for o, n in plan.numbers.items())
    stride = math.ceil(plan.survey.whole.tokens.total() / (_CHECKED_TOKENS * len(keep)))
    changed = 0
    for rows in keep:
        for number in range(0, len(rows), stride):
            text = before.decode(rows[number].unpadded().input_ids, skip_special_tokens=False)
            expected = list(map(plan.numbers.get, before.encode(text).ids))
            if None not in expected and expected != after.encode(text).ids:
                changed += 1
    checks = [
        Check.at_most("misplaced_tokens", misplaced, 0),
        Check.at_most("changed_rows", changed, 0),
    ]
    if plan.spells_bytes:
        checks.append(Check.at_most("lost_characters", _lost_characters(before, after), 0))
    return checks


def _lost_characters(before: Tokenizer, after: Tokenizer) -> int:
    """Of characters that hold every byte of UTF-8 between them, those that come back otherwise."""
    prefix = getattr(before.model, "continuing_subword_prefix", None) or ""

    def read_back(tokenizer: Tokenizer, text: str) -> str:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        pieces = [str(tokenizer.id_to_token(index)).removeprefix(prefix) for index in ids]
        return str(decoders.ByteFallback().decode(pieces))

    codes = [*range(0x801), *range(0x1000, 0x110000, 0x1000)]
    return sum(read_back(before, chr(code)) != read_back(after, chr(code)) for code in codes)


def spell_held_out(plan: VocabPlan, written: ModelTokenizer) -> Iterator[Row]:
    """The held-out rows in the new ids, as if they were new text: without the tokens that stay
    only for their sake."""
    usable = sorted(plan.numbers[index] for index in plan.unprompted)
    fewer = cut_tokenizer(
        json.loads(written.backend.to_str()), {o: n for n, o in enumerate(usable)}
    )
    other, speller = Tokenizer.from_str(json.dumps(fewer)), Speller(plan.tokenizer)
    for row in plan.survey.held_out:
        new = speller.respell(row, other, smaller=True)
        yield replace(new, input_ids=[usable[index] for index in new.input_ids])
