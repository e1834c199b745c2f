"""Record sparse attention for texts both shorter and longer than its budget of tokens.

transformers picks as many as there are, and then branches on whether that fills the budget.
"""

import contextlib

import torch
from torch import Tensor, nn

from freezecli.formats.python.hub.patching import replacing


def with_full_budget(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    if not torch.compiler.is_exporting():
        return contextlib.nullcontext()
    return replacing(model, {"select_topk_indices": _best_places})


def _best_places(scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """Always `budget` of them. As in transformers, -1 stands for none."""
    scores = nn.functional.pad(scores, (0, budget), value=-torch.inf)
    if deterministic:
        best, places = (part[..., :budget] for part in scores.sort(dim=-1, descending=True, stable=True))
    else:
        best, places = scores.topk(budget)
    return places.masked_fill(best == -torch.inf, -1)
