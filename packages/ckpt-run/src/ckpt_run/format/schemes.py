"""The quantization types, and the tensors that each stores for a weight."""

from dataclasses import dataclass

from ckpt_run.format.errors import UnsupportedTypeError

INT8_TENSOR = "Int8Tensor"
FLOAT8_TENSOR = "Float8Tensor"
PORTABLE_TENSOR = "PortableInt4Tensor"
TILE_PACKED_TENSOR = "Int4TilePackedTo4dTensor"

GROUP_SIZES = (32, 64, 128, 256)
ACTIVATION_FLOOR = 1e-12
# --int4-layout → `packing_format` in the metadata
PACKINGS = {"portable": "portable", "tile-packed": "tile_packed_to_4d"}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class QuantType:
    name: str
    long_name: str
    tensor_class: str
    dynamic: bool
    # The most ‖stored - source‖ / ‖source‖ that passes: several times what sound weights give.
    max_error: float


INT8 = QuantType("int8-weight-only", "int8_weight_only", INT8_TENSOR, False, 0.1)
INT8_DYNAMIC = QuantType(
    "int8-dynamic", "int8_dynamic_activation_int8_weight", INT8_TENSOR, True, 0.1
)
INT4 = QuantType("int4-weight-only", "int4_weight_only", PORTABLE_TENSOR, False, 0.5)
FLOAT8 = QuantType("float8-weight-only", "float8_weight_only", FLOAT8_TENSOR, False, 0.1)
FLOAT8_DYNAMIC = QuantType(
    "float8-dynamic", "float8_dynamic_activation_float8_weight", FLOAT8_TENSOR, True, 0.1
)
# Error feedback moves error to where it does no harm, so these limits only catch a broken tensor.
PALETTE = QuantType("palette", "palette", "PaletteTensor", False, 0.75)
BLOCKWISE = QuantType("blockwise", "blockwise", "BlockwiseTensor", False, 0.75)
INT8_COARSE = QuantType("int8-coarse", "int8_coarse", "CoarseInt8Tensor", False, 0.75)
# These fill a budget. Their weights are stored in tiers, whichever their class.
TIERED = {kind.tensor_class: kind for kind in (BLOCKWISE, PALETTE, INT8_COARSE)}
TYPES = (*TIERED.values(), INT8, INT8_DYNAMIC, INT4, FLOAT8, FLOAT8_DYNAMIC)


def find_type(name: str) -> QuantType:
    """Look a type up by its short or long name, in any letter case."""
    wanted = name.strip().lower().replace("_", "-")
    for quant_type in TYPES:
        if wanted in (quant_type.name, quant_type.long_name.replace("_", "-")):
            return quant_type
    known = ", ".join(quant_type.name for quant_type in TYPES)
    raise UnsupportedTypeError(f"unknown quantization type {name!r}; use one of {known}")


@dataclass(frozen=True)
class Scheme:
    """How one weight is quantized."""

    type: QuantType
    group_size: int = 0
    tile_packed: bool = False

    @property
    def tensor_class(self) -> str:
        return TILE_PACKED_TENSOR if self.tile_packed else self.type.tensor_class

    def block_size(self, shape: Shape) -> list[int]:
        """The extent of the values that share a scale."""
        rows, columns = shape
        return [rows if self.type is FLOAT8_DYNAMIC else 1, self.group_size or columns]

    def parts(self, shape: Shape) -> dict[str, tuple[str, Shape]]:
        """The safetensors dtype and shape of each tensor stored for a weight of this shape."""
        rows, columns = shape
        if self.tile_packed:
            rows, columns = round_up(rows, 8), round_up(columns, 1024)
            return {
                "qdata": ("I32", (rows // 8, columns // 128, 32, 4)),
                "scale_and_zero": ("BF16", (columns // self.group_size, rows, 2)),
            }
        block_rows, block_columns = self.block_size(shape)
        blocks = (rows // block_rows, columns // block_columns)
        if self.type is INT4:
            packed = (rows, columns // 2)
            return {"qdata": ("U8", packed), "scale": ("F16", blocks), "zero_point": ("U8", blocks)}
        if self.tensor_class == INT8_TENSOR:
            return {"qdata": ("I8", shape), "scale": ("F32", blocks), "zero_point": ("I8", blocks)}
        return {"qdata": ("F8_E4M3", shape), "scale": ("F32", blocks)}


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
