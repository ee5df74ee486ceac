"""Write safetensors a piece at a time. The library writes only files that are held whole."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ckpt_run.model.shards import Spec, write_index
from manifest_common.disk.hashing import Digest
from manifest_common.model.headers import TensorInfo, TensorSpec, encode_header
from manifest_common.terminal import console


class ShardWriter:
    """Lays out planned files, then takes their tensors in any order, from several threads."""

    def __init__(
        self, folder: Path, shards: Mapping[str, Sequence[TensorSpec]], metadata: Mapping[str, str]
    ) -> None:
        self.places: dict[str, TensorInfo] = {}
        for name, specs in shards.items():
            offset = (folder / name).write_bytes(encode_header(specs, metadata))
            for spec in specs:
                self.places[spec.name] = TensorInfo(
                    spec.name, spec.dtype, spec.shape, folder / name, offset
                )
                offset += spec.nbytes
        self._written = dict.fromkeys(self.places, 0)
        write_index(folder, shards)

    def write(self, name: str, chunks: Iterable[memoryview]) -> None:
        """The next bytes of a tensor."""
        place = self.places[name]
        with place.file.open("r+b") as file:
            file.seek(place.offset + self._written[name])
            for chunk in chunks:
                self._written[name] += file.write(chunk)

    def finish(self) -> None:
        """A gap in a file would read as zeros, so make sure that there is none."""
        for name, place in self.places.items():
            if self._written[name] != place.nbytes:
                raise ValueError(f"{name} got {self._written[name]} of its {place.nbytes} bytes")


def write_in_order(
    folder: Path,
    shards: Mapping[str, Sequence[Spec]],
    metadata: Mapping[str, str],
    contents: Callable[[Spec], Iterable[memoryview]],
) -> dict[str, Digest]:
    """Write each file from start to end, which gives its digest with no second read."""
    writer, digests = ShardWriter(folder, shards, metadata), {}
    for name, specs in shards.items():
        digest = hashlib.sha256(encode_header(specs, metadata))
        for spec in console.track(specs, f"Writing {name}", len(specs)):
            writer.write(spec.name, _passing(contents(spec), digest.update))
        digests[name] = Digest(digest.hexdigest(), (folder / name).stat().st_size)
    writer.finish()
    return digests


def _passing(
    chunks: Iterable[memoryview], see: Callable[[memoryview], None]
) -> Iterator[memoryview]:
    for chunk in chunks:
        see(chunk)
        yield chunk
