"""An answer's tokens as text, shown as soon as each part of it is certain."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tokenizers.decoders import DecodeStream

from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.replies import certain


def pieces(
    tokenizer: ModelTokenizer, prompt: list[int], tokens: Iterator[int], marks: Collection[int]
) -> Iterator[str]:
    """Of the special tokens, only ``marks`` are shown."""
    backend = tokenizer.backend
    added = backend.get_added_tokens_decoder()
    hidden = {index for index, token in added.items() if token.special and index not in marks}
    stream, held = DecodeStream([token for token in prompt if token not in hidden], False), []
    for token in tokens:
        if token in hidden:
            continue
        held.append(token)
        try:
            piece = stream.step(backend, token)
        except Exception:  # all that it raises, if a stray byte spoils the bytes already shown
            stream, piece = DecodeStream([token], False), tokenizer.decode(held)
        if piece:
            held.clear()
            yield piece
    if rest := tokenizer.decode(held):  # the answer ends inside a character
        yield rest


def before(marker: str, parts: Iterator[str]) -> Iterator[str]:
    """The text up to ``marker``. What may be its beginning is held back."""
    held = ""
    for part in parts:
        held, found, _ = (held + part).partition(marker)
        if found:
            break
        if sure := certain(held, marker):
            yield sure
            held = held[len(sure) :]
    if held:
        yield held
