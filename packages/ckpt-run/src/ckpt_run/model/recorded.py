"""Whether a checkpoint is still the one that a manifest recorded."""

from itertools import chain, combinations, islice

from manifest_common import Checkpoint
from manifest_common.disk.hashing import file_digests, tree_digest
from manifest_common.model.layout import DEFINING_FILES, matching

_MAX_GUESSES = 4096  # each hashes only a list of names


def is_as_recorded(checkpoint: Checkpoint, sha256: str | None) -> bool:
    """A licence, labels or the like may have come since, or have been unknown to that release.

    A manifest holds one hash for all the files, so which of them are new has to be guessed.
    """
    digests = file_digests(checkpoint.source.folder, checkpoint.names())
    if checkpoint.describe(known=digests).sha256 == sha256:
        return True
    defining = {*checkpoint.headers, checkpoint.index, *matching(digests, DEFINING_FILES)}
    others = sorted(digests.keys() - defining)
    guesses = chain.from_iterable(combinations(others, n + 1) for n in range(len(others)))
    for new in islice(guesses, _MAX_GUESSES):
        earlier = {name: digest for name, digest in digests.items() if name not in new}
        if tree_digest(earlier).sha256 == sha256:
            return True
    return False
