"""Cut a safetensors checkpoint to fewer layers or fewer tokens, at disk speed."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from ckpt_prune.commands.importance import Scores as Scores
    from ckpt_prune.commands.importance import score as score
    from ckpt_prune.commands.measuring import Measurement as Measurement
    from ckpt_prune.commands.measuring import measure as measure
    from ckpt_prune.commands.pruning import plan as plan
    from ckpt_prune.commands.pruning import prune as prune
    from ckpt_prune.commands.validation import Validation as Validation
    from ckpt_prune.commands.validation import validate as validate
    from ckpt_prune.commands.vocab_cut import vocab as vocab
    from ckpt_prune.cuts.cut_plan import Plan as Plan
    from ckpt_prune.options import Selection as Selection

__all__, __getattr__ = lazy_exports(__name__)
