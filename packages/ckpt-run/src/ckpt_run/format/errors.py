"""What can be wrong with a quantized file or a request, one class for each."""

from manifest_common import ToolError


class MetadataError(ToolError, ValueError):
    """The quantization metadata of a file cannot be used."""


class InvalidMetadataError(MetadataError):
    """The metadata is not the JSON that the format describes."""


class UnsupportedVersionError(MetadataError):
    """The file's `format_version` is not one that this release reads."""


class UnsupportedBackendError(MetadataError):
    """Something other than torchao quantized the file."""


class UnsupportedTypeError(MetadataError):
    """The quantization type, packing or tensor class is unknown."""


class LeftoverTensorsError(MetadataError):
    """The file holds tensors that its metadata does not account for."""


class MissingTensorsError(MetadataError):
    """The metadata lists tensors that the file lacks."""


class NotQuantizedError(MetadataError):
    """Nothing in the file or state dict is quantized."""


class SelectionError(ToolError, ValueError):
    """The options select no layer, or do not fit the layers."""
