"""What recovery finds, for the tuning and the error estimate that follow it."""

from dataclasses import dataclass, field

from torch import Tensor

from finetune.history.findings import Findings, Kind
from finetune.history.levels import Level
from finetune.history.sweeps import Sweep
from torch_cfd.equations.base import Equation
from torch_cfd.grid import Grid

NEARLY_EXACT = 1e-4
"""With a misfit below this, the work is done in double precision."""


@dataclass
class Recovery:
    """The flow at the last known frame, and what the error estimate needs to know of how it was found.

    Attributes:
        flow: The equation on the frames' grid, with any fitted values.
        sweep: The best sweep. Its last state is the flow.
        probe: A cheap level near the sweep's.
        level_work: The `Level.work` that a forecast may take.
        native: Whether the frames were computed on the sweep's very grid.
        earlier_start: The first state (field, *modes) as it was a third of the way through its fit.
        alternatives: Other equations that fit the frames as well, each with the factor by which it stretches time.
        fitted: The values that were asked for.
    """

    flow: Equation
    sweep: Sweep
    probe: Level
    level_work: float
    native: bool = False
    earlier_start: Tensor | None = None
    alternatives: list[tuple[Equation, float]] = field(default_factory=list)
    fitted: dict[str, float] = field(default_factory=dict)

    @property
    def keeps_last_frame(self) -> bool:
        """Whether the state is the last frame itself, and nearly exact."""
        sweep = self.sweep
        whole = sweep.level.grid == self.flow.grid and sweep.is_clean
        return whole and bool(sweep.observations.tests) and sweep.misfit < NEARLY_EXACT

    def findings(self, grid: Grid) -> Findings:
        """The summary for users, of a refinement on `grid`."""
        sweep = self.sweep
        kind: Kind = "points" if sweep.sampling.points else "truncated"
        if sweep.level.grid == self.flow.grid and sweep.observations.tests:
            kind = "resolved"
        return Findings(kind, grid.shape, sweep.noise, sweep.observations.missing, sweep.misfit, self.fitted)
