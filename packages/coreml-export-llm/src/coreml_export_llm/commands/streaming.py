"""An answer's tokens as text, shown as soon as each part of it is certain."""

from __future__ import annotations

from collections.abc import Iterator

from tokenizers.decoders import DecodeStream

from ckpt_run.tokenizer.loading import ModelTokenizer


def pieces(tokenizer: ModelTokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    stream, held = DecodeStream(prompt, skip_special_tokens=True), []
    for token in tokens:
        held.append(token)
        try:
            piece = stream.step(tokenizer.backend, token)
        except Exception:  # all that it raises, if a stray byte spoils the bytes already shown
            stream, piece = DecodeStream([token], True), tokenizer.backend.decode(held)
        if piece:
            held.clear()
            yield piece
    if rest := tokenizer.backend.decode(held):  # the answer ends inside a character
        yield rest


def before(marker: str, parts: Iterator[str]) -> Iterator[str]:
    """The text up to ``marker``. What may be its beginning is held back."""
    held = ""
    for part in parts:
        held, found, _ = (held + part).partition(marker)
        if found:
            break
        sure = next(at for at in range(len(held) + 1) if marker.startswith(held[at:]))
        if sure:
            yield held[:sure]
            held = held[sure:]
    if held:
        yield held
