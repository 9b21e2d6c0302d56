"""Recomputing and compiling, a block at a time. Only `forward` is replaced, so no name in a checkpoint changes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# Each size of crop, with and without gradients, is a graph of its own.
_MOST_GRAPHS = 64
_DEAR_TO_RECOMPUTE = (
    "mm",
    "addmm",
    "_scaled_mm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def recompute_and_compile(
    blocks: Sequence[nn.Module], checkpointing: Literal["none", "selective", "full"], *, compiled: bool
) -> None:
    if checkpointing == "none" and not compiled:
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if checkpointing == "selective":
        kept = [getattr(torch.ops.aten, name).default for name in _DEAR_TO_RECOMPUTE]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if checkpointing == "none" or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    shared: Callable[..., Any] = run
    if compiled:
        shared = torch.compile(run)  # one function for all, so that like blocks share their graphs
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    for block in blocks:
        block.forward = partial(shared, block.forward)
