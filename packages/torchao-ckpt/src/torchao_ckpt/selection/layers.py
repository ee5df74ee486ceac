"""Find a model's weight matrices and what each is for, from its modules or from names alone."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpt_run.format.schemes import Shape
from torchao_ckpt.selection.direct_use import directly_used_children

if TYPE_CHECKING:
    from torch import nn

# These are searched for in the names and class names of the modules between a block and a linear.
_ATTENTION = re.compile(r"att(n|ention)|mha|\b(w?[qkv]|to_\w*[qkv]|\w*qkv\w*|[qkv]_proj|query)\b")
_BLOCK_BODY = re.compile(
    r"mlp|ffn|feed_?forward|mixer|moe|expert|intermediate|glu|conv|dense|per_layer_"
    r"|\b(ff|output|(fc|lin|linear|w)_?\d|w?o|(o|out|up|down|gate)_proj)\b"
)
_CONDITIONING = re.compile(r"ada_?(ln|norm|layer)|modulation|\bnorm\w*")

_ROUTER = re.compile(r"(^|\.)(router(\.\w+)?|shared_expert_gate)$")
_EMBEDDING = re.compile(r"(^|_)(emb|embed|embeddings?|wte|wpe|shared|codebook)$|^embed_|_bias$")
_POSITIONAL = re.compile(r"(^|_)pos|wpe|type|segment|relative")

PER_LAYER_TABLE = "embed_tokens_per_layer"  # Gemma 4's second token table, half of a small model
CONV1D = "Conv1D stores its weight transposed, and torchao runs only nn.Linear"
FUSED_EXPERTS = "fused experts are not nn.Linear layers"
_INSIDE_MHA = "nn.MultiheadAttention reads this weight directly"
_NOT_LINEAR = "not the weight of a linear layer"


class Role(enum.Enum):
    CORE = "attention or MLP linear in a transformer block"
    LINEAR = "any other linear"
    CUSTOM = "linear whose weight may be used outside F.linear"
    HEAD = "untied output projection"
    TABLE = "token embedding table"
    OTHER = "cannot be quantized"


@dataclass(frozen=True)
class Layer:
    """A weight with two or more dimensions."""

    name: str
    shape: Shape
    nbytes: int
    role: Role
    # Why a weight whose role is OTHER cannot be quantized.
    obstacle: str = ""
    # Other names of the same tensor.
    tied: tuple[str, ...] = ()
    # Buffers of its module that are computed and never stored, like Gemma's embedding scale.
    computed: tuple[str, ...] = ()


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", name))]


def block_of(path: str) -> str | None:
    """The outermost numbered module on a path: `model.layers.3` for anything inside that."""
    match = re.match(r"(.*?\.)??\d+(?=\.)", path)
    return match.group() if match else None


def core_linears(linears: Iterable[str], classes: Mapping[str, str] | None = None) -> set[str]:
    """Those of the linear modules that are attention or MLP in a stack of transformer blocks.

    A stack is a numbered container with attention in any of its blocks, so that the recurrent
    blocks of a hybrid count too. `classes` gives class names by path, where they are known.
    """
    classes = classes or {}
    stacks: dict[str, dict[str, str]] = defaultdict(dict)
    for path in linears:
        if (block := block_of(path)) is not None:
            steps = path.split(".")
            inner = range(block.count(".") + 1, len(steps))
            labels = (f"{steps[i]} {classes.get('.'.join(steps[: i + 1]), '')}" for i in inner)
            stacks[module_of(block)][path] = " ".join(labels).lower()
    return {
        path
        for stack in stacks.values()
        if any(_ATTENTION.search(labels) for labels in stack.values())
        for path, labels in stack.items()
        if (_ATTENTION.search(labels) or _BLOCK_BODY.search(labels))
        and not _CONDITIONING.search(labels)
    }


def _routers(linears: Iterable[str], names: Iterable[str]) -> set[str]:
    """Linears that choose experts. They are tiny, and a small error there changes the choice."""
    mixtures = {name.split(".experts.")[0] for name in names if ".experts." in name}
    gates = {f"{mixture}.gate" for mixture in mixtures}
    return {path for path in linears if path in gates or _ROUTER.search(path)}


def layers_of_module(model: "nn.Module") -> list[Layer]:
    """The layers of a module, which may be on the meta device. A shared weight appears once."""
    from torch import nn

    modules = dict(model.named_modules(remove_duplicate=False))
    owners: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    linears = [path for path, module in modules.items() if isinstance(module, nn.Linear)]
    core = core_linears(linears, {path: type(module).__name__ for path, module in modules.items()})
    core -= _routers(linears, (names[0] for names in owners.values()))
    table, head = (_ask(model, f"get_{end}_embeddings") for end in ("input", "output"))

    def classify(name: str, dimensions: int) -> tuple[Role, str]:
        path, _, leaf = name.rpartition(".")
        module = modules[path]
        if any(isinstance(modules[p], nn.MultiheadAttention) for p in (path, module_of(path))):
            return Role.OTHER, _INSIDE_MHA
        if isinstance(module, nn.Embedding) and leaf == "weight":
            tokens = module is table if table else not _POSITIONAL.search(path.split(".")[-1])
            if (tokens or path.endswith(PER_LAYER_TABLE)) and module.max_norm is None:
                return Role.TABLE, ""
            return Role.OTHER, "an embedding other than the token table"
        if isinstance(module, nn.Linear) and leaf == "weight" and dimensions == 2:
            parent, _, child = path.rpartition(".")
            own_forward = type(module).forward is not nn.Linear.forward
            owner: type = type(modules[parent])
            if own_forward or child in directly_used_children(owner):
                return Role.CUSTOM, ""
            if module is head:
                return Role.HEAD, ""
            return (Role.CORE if path in core else Role.LINEAR), ""
        if type(module).__name__ == "Conv1D":
            return Role.OTHER, CONV1D
        return Role.OTHER, FUSED_EXPERTS if dimensions == 3 and "expert" in name else _NOT_LINEAR

    layers = []
    for parameter in model.parameters():
        if parameter.ndim < 2:
            continue
        uses = {name: classify(name, parameter.ndim) for name in owners[id(parameter)]}
        # A shared weight is a table if any use is, and otherwise stays plain if any use must.
        rank = {Role.TABLE: 0, Role.OTHER: 1}
        name, *tied = sorted(uses, key=lambda use: rank.get(uses[use][0], 2))
        nbytes = parameter.numel() * parameter.element_size()
        owner = modules[module_of(name)]
        computed = sorted(dict(owner.named_buffers(recurse=False)).keys() - owner.state_dict())
        shape = tuple(parameter.shape)
        layers.append(Layer(name, shape, nbytes, *uses[name], tuple(tied), tuple(computed)))
    return layers


def _ask(model: "nn.Module", method: str) -> object:
    try:
        return getattr(model, method)()
    except (AttributeError, NotImplementedError):
        return None


def layers_of_names(shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> list[Layer]:
    """The layers of a checkpoint whose model cannot be built, judged by names and shapes."""
    matrices = {
        module_of(name): shape
        for name, shape in shapes.items()
        if len(shape) == 2 and name.rpartition(".")[2] == "weight"
    }
    leaves = {path: path.rpartition(".")[2].lower() for path in matrices}
    # A bias as long as the second dimension gives a Conv1D away, and its square namesakes too.
    transposed = {
        leaves[path]
        for path, (rows, columns) in matrices.items()
        if rows != columns and shapes.get(f"{path}.bias") == (columns,)
    }
    linears = {
        path
        for path, leaf in leaves.items()
        if f"{path}.bias" in shapes or not (_EMBEDDING.search(leaf) or "embeddings" in path)
    }
    core = core_linears(linears) - _routers(linears, shapes)

    def classify(name: str) -> tuple[Role, str]:
        path, _, parameter = name.rpartition(".")
        if any(f"{owner}.in_proj_weight" in shapes for owner in (path, module_of(path))):
            return Role.OTHER, _INSIDE_MHA
        if path not in matrices or parameter != "weight":
            fused = len(shapes[name]) == 3 and "expert" in name
            return Role.OTHER, FUSED_EXPERTS if fused else _NOT_LINEAR
        if leaves[path] in transposed:
            return Role.OTHER, CONV1D
        if path in linears:
            if leaves[path] == "lm_head":
                return Role.HEAD, ""
            return (Role.CORE if path in core else Role.LINEAR), ""
        if _POSITIONAL.search(leaves[path]):
            return Role.OTHER, "an embedding other than the token table"
        return Role.TABLE, ""

    return [
        Layer(name, shape, sizes[name], *classify(name))
        for name, shape in shapes.items()
        if len(shape) >= 2
    ]
