"""Open a model as a stack of layers to score."""

import torch

from ckpt_prune.scoring.calibration import judged_task
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import NotAStack, Stack
from manifest_common import UsageError, open_checkpoint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def loaded_task(anatomy: Anatomy) -> str:
    task = judged_task(anatomy)
    return "embed" if task == "hidden" else task


def open_stack(anatomy: Anatomy, device: str, dtype: str) -> Stack:
    if dtype not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    task = loaded_task(anatomy)
    checkpoint = anatomy.checkpoint
    if checkpoint.source.hub_id:  # only its headers may be here so far
        checkpoint = open_checkpoint(checkpoint.source)
    streamed = StreamedModel(
        checkpoint,
        device,
        task=task,
        dtype=DTYPES[dtype],
        keep=device != "cpu",
    )
    if task == "classify" and getattr(streamed.model.config, "pad_token_id", None) is None:
        streamed.model.config.pad_token_id = -1  # or it refuses a batch, though none is padded
    try:
        stack = Stack(streamed)
        ids = torch.ones(2, 3, dtype=torch.long, device=streamed.device)
        if stack.record({"input_ids": ids}).embedded.shape[:-1] != ids.shape:
            raise NotAStack(f"{anatomy.family} layers do not pass on one vector for each token")
        if len(stack.paths) != anatomy.depth:
            raise NotAStack(f"{anatomy.family} runs {len(stack.paths)} of {anatomy.depth} layers")
    except NotAStack as error:
        raise NotAStack(f"{error}, so they cannot be scored or repaired") from None
    return stack
