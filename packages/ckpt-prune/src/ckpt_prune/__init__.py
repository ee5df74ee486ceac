"""Cut a safetensors checkpoint to fewer layers at disk speed, and repair the cut."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from ckpt_prune.importance import Scores as Scores
    from ckpt_prune.importance import score as score
    from ckpt_prune.measuring import Measurement as Measurement
    from ckpt_prune.measuring import measure as measure
    from ckpt_prune.planning import Plan as Plan
    from ckpt_prune.pruning import plan as plan
    from ckpt_prune.pruning import prune as prune
    from ckpt_prune.selection import Selection as Selection
    from ckpt_prune.validation import Validation as Validation
    from ckpt_prune.validation import validate as validate

_EXPORTS = {
    "Measurement": "measuring",
    "Plan": "planning",
    "Scores": "importance",
    "Selection": "selection",
    "Validation": "validation",
    "measure": "measuring",
    "plan": "pruning",
    "prune": "pruning",
    "score": "importance",
    "validate": "validation",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
