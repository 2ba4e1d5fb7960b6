"""Solve through the known frames, and draw the state towards each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from finetune.history.levels import Level
from finetune.history.observations import Observations
from finetune.history.sampling import Sampling


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass of the solver through the known frames, which runs when its result is first asked for.

    At each frame the state gains a share of the innovation, which is the frame minus the state's own sampling. The
    large scales then stay near the frames, and drive the hidden ones towards the real flow's.

    Args:
        observations: The frames.
        level: The solver.
        sampling: How the frames come from the flow.
        start: The state (field, *any modes) at the first frame, before that frame is used.
        gain: The share: 1 for clean frames, and less where noise should average out.
        fitted: False if `start` is a mere guess. Then frame i, counted from 1, has a share of at least 1/i.
    """

    observations: Observations
    level: Level
    sampling: Sampling
    start: Tensor
    gain: float = 1.0
    fitted: bool = False

    def but(self, **changes: Any) -> "Sweep":
        """The sweep with other arguments."""
        return replace(self, **changes)

    @property
    def innovations(self) -> Tensor:
        """(time, field, *shape)."""
        return self._result[0][0]

    @property
    def states(self) -> Tensor:
        """(time, field, *modes), each after its frame was used."""
        return self._result[1][0]

    @cached_property
    def misfit(self) -> float:
        """The relative size of the last innovations."""
        return self.observations.recent_misfit(self.innovations)

    @property
    def is_clean(self) -> bool:
        """Whether the frames are taken as they are, with no noise and no gaps."""
        return self.gain == 1 and self.observations.present is None

    @property
    def noise(self) -> float:
        """The part of `misfit` that is noise. The best gain is the forecast's share of the innovation's variance."""
        return float(self.misfit * (1 - self.gain) ** 0.5)

    @cached_property
    def forecasts(self) -> Tensor:
        """(time, field, *modes): the states before their frames were used."""
        increments = [self.increment(innovation, index) for index, innovation in enumerate(self.innovations)]
        return self.states - torch.stack(increments)

    @property
    def grid_error(self) -> float:
        """Roughly what this level's grid would cost a forecast."""
        return self.sampling.grid_error(self.level.grid, self.forecasts[-1])

    def twin(self) -> "Sweep":
        """A filter that starts from scratch, on whole and noiseless frames of this sweep's own states."""
        frames = replace(self.observations, frames=self.sampling.observe(self.states), present=None)
        return self.but(observations=frames, start=self.states[0], fitted=False)

    def run(self, starts: Tensor, frames: int | None = None, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The innovations and the states, each (member, time, field, ...). Both are differentiable in `starts`.

        Args:
            starts: (member, field, *modes), in place of `start`.
            frames: Stop after this many.
            offsets: (member, time, field, *shape), added to the innovations.
        """
        state = starts
        innovations = []
        states = []
        for index in range(frames or len(self.observations.frames)):
            if index:
                state = self.level.advance(state, index - 1)
            innovation = self.observations.innovation(index, self.sampling.observe(state))
            if offsets is not None:
                innovation = innovation + offsets[:, index]
            state = state + self.increment(innovation, index)
            innovations.append(innovation)
            states.append(state)
        return torch.stack(innovations, 1), torch.stack(states, 1)

    def increment(self, innovation: Tensor, index: int) -> Tensor:
        """What the state (..., field, *modes) gains from frame `index`'s innovation (..., field, *shape)."""
        gain = self.gain if self.fitted else max(self.gain, 1 / (index + 1))
        return self.level.flow.constrained(self.sampling.lift(gain * innovation, self.level.grid))

    @cached_property
    def _result(self) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return self.run(self.level.admit(self.start[None]))
