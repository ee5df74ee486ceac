"""Decide which layers are quantized and how. Every other layer gets a reason."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from ckpt_run.asking.flags import Flag, Flags
from ckpt_run.format.errors import SelectionError, UnsupportedTypeError
from ckpt_run.format.records import some
from ckpt_run.format.schemes import (
    FLOAT8_DYNAMIC,
    GROUP_SIZES,
    INT4,
    INT8,
    INT8_COARSE,
    PACKINGS,
    TIERED,
    TYPES,
    Scheme,
    find_type,
)
from ckpt_run.options import MAX_SEED, Samples
from manifest_common import UsageError
from manifest_common.disk.sizes import format_size
from torchao_ckpt.selection.layers import CONV1D, Layer, Role
from torchao_ckpt.selection.shapes import ENGINE, GPU, MENUS, Menu

PROFILES = {"core": {Role.CORE}, "all-linear": {Role.CORE, Role.LINEAR, Role.HEAD}}
_SMALLEST_SOLVED = 32
_DEFAULT_GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Recipe(Flags):
    """What to quantize, and to which type. The fields are the command's flags."""

    type: Annotated[str, Flag(", ".join(t.name for t in TYPES) + ".", "TYPE", public=True)] = (
        INT8.name
    )
    profile: Annotated[
        str, Flag("core (attention and MLP in blocks) or all-linear.", "NAME", public=True)
    ] = "core"
    include: Annotated[
        Sequence[str], Flag("Add these linears. Repeatable.", "GLOB", public=True)
    ] = ()
    exclude: Annotated[
        Sequence[str], Flag("Leave these layers out. Repeatable, and wins.", "GLOB", public=True)
    ] = ()
    embeddings: Annotated[
        str | None,
        Flag(
            "Also quantize the token table and the head. A tied table is stored once.",
            "int8",
            public=True,
        ),
    ] = None
    group_size: Annotated[
        int | None, Flag("int4: 32, 64, 128 or 256. Default: up to 128, as fits.", "N")
    ] = None
    int4_layout: Annotated[
        str, Flag("portable, or tile-packed (CUDA only).", "NAME", public=True)
    ] = "portable"
    bits: Annotated[
        int | None,
        Flag(
            "One width for all, in place of --max-bytes. blockwise: 4 or 8. "
            "palette: 3 (gpu only), 4, 6 or 8.",
            "N",
        ),
    ] = None
    target: Annotated[
        str | None,
        Flag("palette, int8-coarse: gpu (default) or neural-engine.", "NAME", public=True),
    ] = None
    samples: Samples = None
    seed: Annotated[
        int | None, Flag("The seed of those rows. Default: 0.", "N", least=0, most=MAX_SEED)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normal = {
            "type": _type_name(self.type),
            "profile": _choice("--profile", self.profile, list(PROFILES)),
            "int4_layout": _choice("--int4-layout", self.int4_layout, list(PACKINGS)),
            "embeddings": self.embeddings and _choice("--embeddings", self.embeddings, ["int8"]),
            "target": self.target and _choice("--target", self.target, [GPU, ENGINE]),
            "include": (self.include,) if isinstance(self.include, str) else tuple(self.include),
            "exclude": (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude),
        }
        for field, value in normal.items():
            object.__setattr__(self, field, value)
        if self.group_size not in (None, *GROUP_SIZES):
            raise UsageError(f"--group-size must be 32, 64, 128 or 256, not {self.group_size}")
        if self.type != INT4.name:
            self.refuse("group_size", "int4_layout", because=f"applies only to --type {INT4.name}")
        if self.is_solved:
            self._check_solved()
        else:
            self.refuse("bits", because="applies only to --type blockwise and palette")
            self.refuse("target", because="applies only to --type palette and int8-coarse")

    def _check_solved(self) -> None:
        needless = f"does not apply to --type {self.type}"
        self.refuse("profile", "include", "embeddings", because=needless)
        if self.type == INT8_COARSE.name:
            self.refuse("bits", because=needless)
        target = self.target or GPU
        if (self.type, target) not in MENUS:
            raise UsageError(
                f"--type {self.type} is a format for the GPU; for --target {target}, "
                "use --type palette"
            )
        if self.bits is not None and self.bits not in self.menu.widths:
            raise UsageError(
                f"--bits must be one of {', '.join(map(str, self.menu.widths))} for "
                f"--type {self.type} on the {target}, not {self.bits}"
            )

    @property
    def is_solved(self) -> bool:
        """Whether the type fills a budget, from the model's measured sensitivities."""
        return find_type(self.type) in TIERED.values()

    @property
    def menu(self) -> Menu:
        return MENUS[self.type, self.target or GPU]

    @property
    def tile_packed(self) -> bool:
        return self.int4_layout == "tile-packed"


def _type_name(given: str) -> str:
    try:
        return find_type(given).name
    except UnsupportedTypeError as error:
        raise UsageError(str(error)) from error


def _choice(flag: str, value: str, choices: list[str]) -> str:
    normal = value.strip().lower().replace("_", "-")
    if normal not in choices:
        raise UsageError(f"{flag} must be {' or '.join(choices)}, not {value!r}")
    return normal


@dataclass(frozen=True)
class Skip:
    """A weight that stays as it is."""

    name: str
    reason: str
    bytes: int


@dataclass(frozen=True)
class Selection:
    scheme: Scheme
    chosen: dict[Layer, Scheme]
    skipped: list[Skip]


def select(layers: Sequence[Layer], recipe: Recipe) -> Selection:
    for flag, patterns in (("--include", recipe.include), ("--exclude", recipe.exclude)):
        for pattern in patterns:
            if not any(_matches(layer, [pattern]) for layer in layers):
                example = f"; they have names like {layers[-1].name}" if layers else ""
                raise SelectionError(f"{flag} {pattern!r} matches no layer{example}")

    reasons = {layer: _reason_to_leave(layer, recipe) for layer in layers}
    wanted = [layer for layer in layers if not reasons[layer]]
    for pattern in recipe.include:
        matched = [layer for layer in layers if _matches(layer, [pattern])]
        if all(reasons[layer] and not _matches(layer, recipe.exclude) for layer in matched):
            why = reasons[matched[0]]
            raise SelectionError(
                f"--include {pattern!r} adds no layer; what it matches is left: {why}"
            )
    if recipe.embeddings and not any(layer.role is Role.TABLE for layer in wanted):
        raise SelectionError("--embeddings int8 found no token table to quantize")
    # A head that only --embeddings brought in is int8, like the table.
    tables = {
        layer
        for layer in wanted
        if recipe.embeddings
        and (
            layer.role is Role.TABLE or (layer.role is Role.HEAD and not _in_profile(layer, recipe))
        )
    }
    linears = [layer for layer in wanted if layer not in tables]
    scheme = _scheme_for(linears, recipe)
    reasons |= {layer: _misfit(layer, scheme) for layer in linears}

    chosen = {
        layer: Scheme(INT8) if layer in tables else scheme for layer in wanted if not reasons[layer]
    }
    skipped = [Skip(layer.name, why, layer.nbytes) for layer, why in reasons.items() if why]
    if not chosen or (linears and chosen.keys() <= tables):
        detail = ". ".join(summarize_skips(skipped)[:3]) or "the model has no weight matrix"
        raise SelectionError(f"nothing to quantize: {detail}")
    return Selection(scheme, chosen, skipped)


def summarize_skips(skipped: Sequence[Skip]) -> list[str]:
    """One line for each reason, the largest first."""
    groups: dict[str, list[Skip]] = defaultdict(list)
    for skip in skipped:
        groups[skip.reason].append(skip)
    sizes = {reason: sum(skip.bytes for skip in group) for reason, group in groups.items()}
    return [
        f"skipped {some([skip.name for skip in groups[reason]], 1)} ({format_size(size)}): {reason}"
        for reason, size in Counter(sizes).most_common()
    ]


def _matches(layer: Layer, patterns: Sequence[str]) -> bool:
    """A glob matches any run of whole dot-separated steps of a name."""
    names = (layer.name, *layer.tied)
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names for pattern in patterns)


def _in_profile(layer: Layer, recipe: Recipe) -> bool:
    return layer.role in PROFILES[recipe.profile] or _matches(layer, recipe.include)


def _reason_to_leave(layer: Layer, recipe: Recipe) -> str:
    if layer.role is Role.OTHER and not (recipe.is_solved and layer.obstacle == CONV1D):
        return layer.obstacle
    if 0 in layer.shape:
        return "empty"
    if _matches(layer, recipe.exclude):
        return "matches --exclude"
    if recipe.is_solved:
        if layer.role in (Role.LINEAR, Role.CUSTOM):
            return "not an attention or MLP linear that the model calls"
        return "too small to gain from this type" if min(layer.shape) < _SMALLEST_SOLVED else ""
    if recipe.embeddings and layer.role in (Role.TABLE, Role.HEAD):
        return ""
    if layer.role is Role.TABLE:
        what = "the token table and the head tied to it" if layer.tied else "the token table"
        return f"{what}; --embeddings int8 takes it"
    if layer.role is Role.CUSTOM and not _in_profile(layer, recipe):
        return "the model's code uses this weight directly, which may not run; --include takes it"
    if not _in_profile(layer, recipe):
        return "outside the core profile; --profile all-linear or --include takes it"
    return ""


def _scheme_for(linears: Sequence[Layer], recipe: Recipe) -> Scheme:
    if recipe.type != INT4.name:
        return Scheme(find_type(recipe.type))
    # A layer that no group fits is skipped whatever the choice, so it has no say.
    widths = [layer.shape[1] for layer in linears if layer.shape[1] % min(GROUP_SIZES) == 0]
    default = next(size for size in _DEFAULT_GROUPS if all(width % size == 0 for width in widths))
    group_size = recipe.group_size or default
    if misfits := [width for width in widths if width % group_size]:
        raise SelectionError(
            f"--group-size {group_size} does not divide the width {misfits[0]} "
            f"({len(misfits)} of {len(linears)} layers do not fit); "
            f"use --group-size {default}, or --exclude those layers"
        )
    return Scheme(INT4, group_size, recipe.tile_packed)


def _misfit(layer: Layer, scheme: Scheme) -> str:
    rows, columns = layer.shape
    if scheme.group_size and columns % scheme.group_size:
        return f"no group size divides its width, {columns}"
    if scheme.type is FLOAT8_DYNAMIC and (rows % 16 or columns % 16):
        return "float8 matrix products need both dimensions to be multiples of 16"
    if scheme.type is FLOAT8_DYNAMIC and layer.shape == (128, 128):
        return "torchao takes one scale for 128 x 128 values to mean scaling by blocks, and fails"
    return ""
