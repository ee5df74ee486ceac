"""Find the linears whose weight a model's code uses directly, not by calling the layer.

torchao's tensors support little besides `F.linear`, so such a model would load and then crash.
"""

import inspect
import re
from functools import cache

# Asking for a weight's dtype or shape is harmless, and so is slicing it.
_DIRECT_USE = re.compile(r"(?<!isinstance\()self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape)|\[)")
_SET_UP = re.compile(r"init|reset|tie|resize|load")


@cache
def directly_used_children(owner: type) -> frozenset[str]:
    """The children whose `.weight` a method of this class reads, going by its source."""
    names: set[str] = set()
    for base in owner.__mro__:
        # PyTorch's own fast paths step aside for tensor subclasses.
        if base.__module__.startswith("torch."):
            continue
        for name, member in vars(base).items():
            if not inspect.isfunction(member) or _SET_UP.search(name):
                continue
            method = inspect.unwrap(member)
            if "weight" in method.__code__.co_names:
                try:
                    names.update(_DIRECT_USE.findall(inspect.getsource(method)))
                except OSError:  # defined at a prompt, or shipped without source
                    continue
    return frozenset(names)
