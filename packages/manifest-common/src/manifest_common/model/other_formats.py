"""Naming a model that comes in a format that the tools do not read."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from manifest_common.model.layout import PICKLES

_SOURCE = "give the transformers model that it was made from"
_RESAVE = "load it with transformers{}, and write it as safetensors with save_pretrained()"
# Endings of file names, the format, and the way out. Of a folder with several, the first counts.
_FORMATS: tuple[tuple[tuple[str, ...], str, str], ...] = (
    ((".gguf", ".ggml", ".llamafile"), "GGUF", _SOURCE),
    (("pytorch_model.bin", ".bin.index.json"), "pickled PyTorch", _RESAVE.format("")),
    ((".h5", ".keras", ".pb"), "TensorFlow", _RESAVE.format(" 4 and from_tf=True")),
    ((".msgpack",), "Flax", _RESAVE.format(" 4 and from_flax=True")),
    ((".onnx", ".ort", "/onnx"), "ONNX", _SOURCE),
    (("openvino_model.xml", "openvino_model.bin"), "OpenVINO", _SOURCE),
    ((".mlpackage", ".mlmodel", ".mlmodelc"), "Core ML", _SOURCE),
    ((".tflite", ".litertlm", ".task"), "LiteRT", _SOURCE),
    ((".pte",), "ExecuTorch", _SOURCE),
    ((".nemo",), "NeMo", _SOURCE),
    ((".engine",), "TensorRT", _SOURCE),
    (("weights.npz",), "MLX", _SOURCE),
    (("/params.json",), "Meta's or Mistral's own", "give its edition for transformers"),
    (PICKLES, "pickled PyTorch", _RESAVE.format("")),
)


class OtherFormat(NamedTuple):
    file: str
    title: str
    remedy: str

    def refusal(self, model: str) -> str:
        return f"{model} is in {self.title} format ({self.file}), which is not read; {self.remedy}"


def other_format(path: Path, names: Collection[str] = ()) -> OtherFormat | None:
    """Of a file or a folder. `names` are the files that a Hub repository has, fetched or not."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"GGUF"):  # Ollama's files have no ending
            return OtherFormat(path.name, "GGUF", _SOURCE)
        if start[8:] == b"{":  # safetensors, whatever its name
            return None
    found = [path.name, *sorted({*names, *(entry.name for entry in path.glob("*"))})]
    for endings, title, remedy in _FORMATS:
        for candidate in found:
            if f"/{candidate}".lower().endswith(endings) and "_args." not in candidate:
                return OtherFormat(candidate, title, remedy)
    return None
