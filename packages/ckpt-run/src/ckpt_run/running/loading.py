"""A model whose forward is its own, and whose weights are read when that reaches them.

A block is loaded on entry, and the one before it is freed. A large table is read by the rows that
a call needs. Whatever is not loaded holds NaN, so that no use of it can go unnoticed.
"""

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckpt_run.running import products
from ckpt_run.running.devices import require_device
from ckpt_run.running.modules import compute_buffers
from ckpt_run.running.pages import Pages
from ckpt_run.running.skeleton import Skeleton
from ckpt_run.running.stored import StoredWeights
from manifest_common import Checkpoint

# Blocks that together are no larger stay in memory, and so does a table of a quarter of this.
RESIDENT_BYTES = 512 * 2**20
TOKEN_TABLE = re.compile(r"embed_(tokens|in)|word_embeddings|tok_embeddings|wte")
# After a smaller block, trimming the heap costs more than it saves. Decoding leaves more behind.
_TRIMMED_BYTES, _TRIMMED_DECODED_BYTES = 16 * 2**20, 2**20
_SLAB_VALUES = 2**21
_GATHERED_ROWS = 64  # at a time, since the system maps far more than the pages that are read


class StreamedModel:
    """`model` is called as any transformers model. `body` is its text part, without the head.

    `task` picks a class other than the saved one. Without `keep`, even a small model streams.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: object = "cpu",
        *,
        task: str | None = None,
        dtype: torch.dtype = torch.float32,
        keep: bool = True,
    ) -> None:
        self.checkpoint, self.device = checkpoint, torch.device(require_device(device))
        self.stored = StoredWeights(checkpoint, self.device)
        self.skeleton = skeleton = Skeleton.of(checkpoint, task, dtype)
        self.model = model = skeleton.model
        self.body, unused = skeleton.body, skeleton.towers
        paths = {module: path for path, module in model.named_modules()}
        skeleton.require_complete(self.stored.shapes, checkpoint.source.name, unused)
        compute_buffers(model, self.device)

        self.blocks = {paths[block]: block for block in find_blocks(self.body)}
        # The stored key of each tensor, and the keys that transformers has to rearrange.
        self.keys: dict[str, str] = {}
        self._rearranged: dict[str, str] = {}
        for key in self.stored.shapes:
            if (name := skeleton.target(key)) and not re.search(unused, name):
                if skeleton.rearranges(key):
                    self._rearranged[key] = name
                else:
                    self.keys = dict.fromkeys(skeleton.ties.get(name, ()), key) | self.keys
                    self.keys[name] = key
        self._replaced: dict[str, Tensor] = {}
        self._pages = Pages()
        self._loaded: set[str] = set()
        room = RESIDENT_BYTES
        if self.device.type == "cuda":
            room = torch.cuda.mem_get_info(self.device)[0] // 4
        self._room = room if keep else 0
        self.keep = (
            sum(p.nbytes for b in self.blocks.values() for p in b.parameters()) <= self._room
        )
        self._blank("")
        if self.stored.decodes:
            _trim_heap()  # or its peak would stand on what quantizing it has freed
        self._install(paths)

    def _install(self, paths: Mapping[nn.Module, str]) -> None:
        products.use_in(self.model)
        inside = tuple(f"{path}." for path in self.blocks)
        for path, block in self.blocks.items():
            block.forward = partial(self._enter, path, block.forward)
        tables = set()
        head = self.model.get_output_embeddings()
        for module, path in paths.items():
            if (key := self.keys.get(name := f"{path}.weight")) is None:
                continue
            if rounding := self.stored.input_rounding(key):
                module.register_forward_pre_hook(lambda _, args, f=rounding: (f(args[0]),))
            if name.startswith(inside) or module.get_parameter("weight").nbytes <= self._room // 4:
                continue
            if isinstance(module, nn.Embedding) and TOKEN_TABLE.search(path):
                module.forward = partial(self._gather, key, module, module.forward)  # type: ignore[method-assign]
                tables.add(name)
            elif module is head and type(module) is nn.Linear:
                module.forward = partial(self._project, key, module)  # type: ignore[method-assign]
                tables.add(name)
        self._fill(lambda name: not name.startswith(inside) and name not in tables)

    def load(self, path: str) -> nn.Module:
        """A block with its weights. They last until another block is loaded."""
        if path not in self._loaded:
            with self._pages.reused():
                self.release()
                self._fill(lambda name: name.startswith(f"{path}."))
            self._loaded.add(path)
        return self.blocks[path]

    def read(self, parameter: Tensor) -> Tensor:
        """The stored values of one of the model's parameters, loaded or not."""
        name = next(name for name, own in self.model.named_parameters() if own is parameter)
        return self.stored.read(self.keys[name])

    def release(self) -> None:
        """Free the loaded blocks, unless `keep` is set."""
        least = _TRIMMED_DECODED_BYTES if self.stored.decodes else _TRIMMED_BYTES
        while self._loaded and not self.keep:
            path = self._loaded.pop()
            self._blank(path)
            if sum(p.nbytes for p in self.blocks[path].parameters()) > least:
                _trim_heap()

    def close(self) -> None:
        """Free every weight now: the model and this object refer to each other."""
        self._loaded.clear()
        self._blank("")

    @contextmanager
    def replacing(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with other values for some parameters of the blocks, by their full names."""
        before = self._replaced
        touched = {path for path in self.blocks for name in weights if name.startswith(f"{path}.")}

        def switch(replaced: dict[str, Tensor]) -> None:
            self._replaced = replaced
            for path in touched & self._loaded:
                self._blank(path)
            self._loaded -= touched

        switch({**before, **weights})
        try:
            yield
        finally:
            switch(before)

    def _enter(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.load(path)
        return forward(*args, **kwargs)

    def _fill(self, wanted: Callable[[str], bool]) -> None:
        shared: dict[str, Tensor] = {}
        for name in filter(wanted, self.keys):
            path, _, leaf = name.rpartition(".")
            module, key = self.model.get_submodule(path), self.keys[name]
            old = getattr(module, leaf)
            if key not in shared:
                value = self._replaced[name] if name in self._replaced else self.stored.read(key)
                shared[key] = self._pages.copy(value, self.device, old.dtype)
            new = shared[key]
            setattr(module, leaf, _frozen(new) if isinstance(old, nn.Parameter) else new)
        if keys := [key for key, name in self._rearranged.items() if wanted(name)]:
            self.skeleton.load({key: self.stored.read(key) for key in keys}, self.device)

    def _blank(self, path: str) -> None:
        for module in self.model.get_submodule(path).modules():
            for leaf, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                blank = torch.full((), torch.nan if old.is_floating_point() else 0, dtype=old.dtype)
                setattr(module, leaf, _frozen(blank.to(self.device).expand(old.shape)))

    def _gather(self, key: str, table: Any, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        """The table's own forward, which may scale, on a table of just the rows in use."""
        used, places = ids.unique(return_inverse=True)
        rows = [
            self.stored.read(key, [slice(index, index + 1) for index in part.tolist()])
            for part in used.split(_GATHERED_ROWS)
        ]
        before = table.weight, table.padding_idx
        table.weight, table.padding_idx = _frozen(torch.cat(rows).to(table.weight)), None
        try:
            return forward(places)
        finally:
            table.weight, table.padding_idx = before

    def _project(self, key: str, head: nn.Linear, x: Tensor) -> Tensor:
        logits = x.new_empty(*x.shape[:-1], head.out_features)
        step = max(1, _SLAB_VALUES // head.in_features)
        for start in range(0, head.out_features, step):
            rows = slice(start, start + step)
            logits[..., rows] = products.linear(x, self.stored.read(key, [rows]).to(x))
        return logits if head.bias is None else logits.add_(head.bias)


def _trim_heap() -> None:
    """glibc keeps the pages of freed activations and decoded weights, and keeps adding to them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList)
        if listed and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Embedding):
            yield child
        else:
            yield from find_blocks(child)
