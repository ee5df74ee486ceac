"""A stateful language model, rewritten for the dynamic engine of Apple's coreai-models.

That engine passes `input_ids` [1, Q] and `position_ids` [1, past + Q], and no mask. It reads logits
for every token, and lets the two caches grow.
"""

from collections.abc import Iterator
from dataclasses import replace

from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Function, Op, Value, ValueType
from coreml_run.mlpackage.package import Package
from coreml_run.mlpackage.positions import for_every_token
from coreml_to_coreai.planning.editing import (
    Binding,
    literal,
    new_op,
    setting,
    with_inputs,
    with_ops,
)

IDS, POSITIONS = "input_ids", "position_ids"
CACHES = ("keyCache", "valueCache")
CAPACITY_AXIS = 3
LONGEST_CALL = 1024  # a longer prompt comes in chunks
MOST_STATES = 4
SOURCE_IDS, SOURCE_MASK = "inputIds", "causalMask"

_ROW = ValueType("tensor", "int32", (1, None))


def for_engine(package: Package) -> Function:
    function = _with_every_token(package)
    function = _with_positions(function)
    function = _with_growing_caches(function)
    for state in function.states:
        if state not in CACHES:
            function = _written_once(function, state)
    return function


def _with_every_token(package: Package) -> Function:
    pick = package.function().producers.get(metadata.LAST_POSITION)
    function = for_every_token(package).function()
    if pick is None:
        return function
    joined = function.producers[metadata.LAST_POSITION]
    every = new_op("identity", joined.outputs[0], x=pick.input("x"))
    return with_ops(function, (every if op is joined else op for op in function.block.ops))


def _with_positions(function: Function) -> Function:
    """Only the width of `position_ids` is read. It is what the mask's width was."""
    mask = Value(SOURCE_MASK, function.types[SOURCE_MASK])
    ops = [
        new_op("identity", Value(SOURCE_IDS, _ROW), x=IDS),
        new_op("causal_mask", mask, queries=IDS, keys=POSITIONS),
    ]
    for op in function.block.ops:
        if op.type == "shape" and op.input("x") == SOURCE_MASK:
            op = new_op("causal_mask_shape", op.outputs[0], queries=IDS, keys=POSITIONS)
        elif op.input("attn_mask") == SOURCE_MASK:
            unmasked = {name: given for name, given in op.inputs.items() if name != "attn_mask"}
            op = with_inputs(replace(op, inputs=unmasked), is_causal=literal(True))
        ops.append(op)
    # The engine takes the first two states for the caches.
    states = [*CACHES, *(name for name in function.states if name not in CACHES)]
    inputs = (
        Value(IDS, _ROW),
        Value(POSITIONS, _ROW),
        *(Value(name, function.types[name]) for name in states),
    )
    return with_ops(replace(function, block=replace(function.block, inputs=inputs)), ops)


def _reads(function: Function, *states: str) -> list[str]:
    """The values that are one of these states, as it is at some point of the call."""
    ops = (op for op in function.block.ops if op.type == "read_state")
    return [op.outputs[0].name for op in ops if op.input("input") in states]


def _with_growing_caches(function: Function) -> Function:
    """A slice of a cache takes all of its capacity, whatever that is."""
    caches, ops = set(_reads(function, *CACHES)), []
    for op in function.block.ops:
        if op.type == "slice_by_index" and op.input("x") in caches:
            op = with_inputs(op, end_mask=literal([axis == CAPACITY_AXIS for axis in range(5)]))
            op = replace(op, outputs=(_any_capacity(op.outputs[0]),))
        ops.append(op)
    inputs = tuple(_any_capacity(v) if v.name in CACHES else v for v in function.block.inputs)
    return with_ops(replace(function, block=replace(function.block, inputs=inputs)), ops)


def _any_capacity(cache: Value) -> Value:
    """Of a cache, or of one layer's part of it."""
    *outer, _, width = cache.type.shape
    return replace(cache, type=replace(cache.type, shape=(*outer, None, width)))


def _written_once(function: Function, state: str) -> Function:
    """Several writes to a state of fixed shape are reported to be lost on the GPU.

    Each layer reads and then writes a slot of its own, so all can read the state as it came in.
    """
    versions = _reads(function, state)
    slots: dict[int, Binding] = {}
    ops = []
    for op in function.block.ops:
        if op.type == "slice_update" and op.input("x") in versions:
            slots[setting(function, op, "begin")[0]] = op.inputs["update"][0]
            size = setting(function, op, "end")[1:]
        elif op.input("x") in versions:
            ops.append(with_inputs(op, x=versions[0]))
        elif op.type != "write_state" or op.input("input") != state:
            ops.append(op)
    updates = tuple(slots[slot] for slot in range(len(slots)))
    return with_ops(function, [*ops, *_one_write(function, state, updates, size)])


def _one_write(
    function: Function, state: str, updates: tuple[Binding, ...], size: list[int]
) -> Iterator[Op]:
    """`size` is that of an update, which leaves out the padding of the state's last axis."""
    whole, end = replace(function.types[state], kind="tensor"), [len(updates), *size]
    stacked = Value(f"{state}.updates", replace(whole, shape=tuple(end)))
    updated = Value(f"{state}.updated", whole)
    yield new_op("stack", stacked, values=updates, axis=literal(0))
    yield new_op(
        "slice_update",
        updated,
        x=_reads(function, state)[0],
        update=stacked.name,
        begin=literal([0] * len(end)),
        end=literal(end),
    )
    yield Op("write_state", f"{state}.write", {"input": (state,), "data": (updated.name,)}, ())
