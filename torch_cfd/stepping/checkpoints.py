"""Recompute blocks of steps in the backward pass, so that a long run's graph stays small."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from torch_cfd.derivatives import is_transformed, records_graph
from torch_cfd.errors import InputError

STEPS_PER_CHECKPOINT = 32
"""A backward pass keeps one state for this many steps, and recomputes the rest."""
SMALL_GRAPH_BYTES = 4 * 1024**2
"""The graph is kept whole until its steps' states take this much, since recomputing a small one gains nothing."""


class GraphSize:
    """Counts the steps that a graph holds."""

    def __init__(self) -> None:
        self._steps = 0
        self._bytes = 0

    def outgrown(self, state: Tensor, steps: int) -> bool:
        """Count `steps` more from `state`, and say whether they should be recomputed."""
        if not records_graph(state) or is_transformed():
            return False
        self._steps += steps
        self._bytes += steps * state.nbytes
        return self._steps > 2 * STEPS_PER_CHECKPOINT and self._bytes > SMALL_GRAPH_BYTES


def recomputed(forward: Callable[[Tensor], Tensor], again: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
    """`forward(state)`, whose graph the backward pass rebuilds from `again(state)`.

    Raises:
        InputError: In the backward pass, if the two differ. The gradient would then be that of another run.
    """
    first_result: list[Tensor] = []

    def run(start: Tensor) -> Tensor:
        if not first_result:
            result = forward(start)
            first_result.append(result.detach())
            return result
        result = again(start)
        _require_same(result.detach(), first_result[0])
        return result

    with set_checkpoint_early_stop(False):
        return checkpoint(run, state, use_reentrant=False)


def _require_same(result: Tensor, expected: Tensor) -> None:
    # A GPU's sums may come in another order; a CPU repeats its bits.
    allowed = torch.finfo(expected.dtype).eps ** 0.5 * expected.abs().max()
    if (result - expected).abs().max() > allowed:
        raise InputError(
            "a closure or a `nonlinear` term gives other values in the backward pass than it did in `solve`. "
            "Call `backward` before changing its weights or anything else that it reads."
        )
