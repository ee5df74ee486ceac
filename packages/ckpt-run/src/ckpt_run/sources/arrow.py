"""Sources that need the `[datasets]` extra: Parquet, Arrow, `save_to_disk` folders, the Hub."""

import importlib
import json
from pathlib import Path
from typing import Any

from ckpt_run.records.options import ReadOptions
from ckpt_run.records.recognition import NumberedRows
from ckpt_run.sources import classes
from ckpt_run.sources.textfiles import check_expansion
from manifest_common import ToolError
from manifest_common.errors import require_extra

_BATCH_ROWS = 256
_BATCH_BYTES = 64 << 20


def _require(module: str, purpose: str, tool: str) -> Any:
    require_extra(tool, "datasets", f"reading {purpose}", module.partition(".")[0])
    return importlib.import_module(module)


def read_arrow(path: Path, name: str, options: ReadOptions, *, parquet: bool) -> NumberedRows:
    pyarrow = _require("pyarrow", name, options.tool)
    try:
        with path.open("rb") as file:
            if parquet:
                reader = _require("pyarrow.parquet", name, options.tool).ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False
                )
                groups = map(reader.metadata.row_group, range(reader.num_row_groups))
                sizes = [(group.total_byte_size, group.num_rows) for group in groups]
                if (size := sum(size for size, _ in sizes)) > _BATCH_BYTES:
                    check_expansion(name, path.stat().st_size, size)
                widest = max((size // max(count, 1) for size, count in sizes), default=0)
                count = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(widest, 1)))
                batches, schema = reader.iter_batches(count, use_threads=False), reader.schema_arrow
            elif file.peek(6).startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
                schema = reader.schema
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            features = classes.stored_features(schema.metadata) if options.label_column else None
            rows = (
                classes.with_class_names(row, features)
                for batch in batches
                for start in range(0, len(batch), _BATCH_ROWS)
                for row in batch.slice(start, _BATCH_ROWS).to_pylist()
            )
            yield from enumerate(rows, 1)
    except pyarrow.ArrowException as error:
        kind = "Parquet" if parquet else "Arrow"
        raise ToolError(f"{name} is not a readable {kind} file: {error}") from error


def saved_dataset_files(folder: Path, split: str) -> list[Path] | None:
    """The data files of a `save_to_disk` folder, which may also hold stale caches."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if split not in splits:
                raise ToolError(
                    f"{folder} has no split {split!r}; pass --split {' or '.join(splits)}"
                )
            folder = folder / Path(split).name
        elif not all((folder / name).is_file() for name in ("state.json", "dataset_info.json")):
            return None
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ToolError(f"{folder} is a damaged save_to_disk folder: {error!r}") from error


def read_hub(
    name: str, config: str | None, split: str, revision: str | None, labelled: bool
) -> NumberedRows:
    datasets = _require("datasets", f"hf:{name}", "calib-data")
    try:
        stream = datasets.load_dataset(name, config, split=split, revision=revision, streaming=True)
        # Decoding images or audio would need further libraries, and only text is used.
        rows = stream.decode(False) if stream.features else stream
        features = classes.features_of(stream) if labelled else None
        yield from enumerate((classes.with_class_names(row, features) for row in rows), 1)
    except Exception as error:  # datasets raises many unrelated types
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ToolError(
            f"cannot read the data set {name}: {reason} (check the name, --config and --split; "
            "a gated set needs `hf auth login`)"
        ) from error
