"""How far from the real flow even a perfect solve from the recovered state will be, and the grid to solve it on."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.history.checks import EXACT_MISFIT
from finetune.history.levels import Level, finer_grids
from finetune.history.observations import FEWEST_TESTS, RECENT_FRAMES
from finetune.history.recovered import Recovery
from finetune.history.sampling import Sampling
from finetune.history.sweeps import Sweep
from finetune.history.variational import prior_power, shell_means
from finetune.smaller import frames_per_piece, on_grid
from finetune.status import status
from torch_cfd.equations.base import Equation
from torch_cfd.grid import Grid, squared_magnitude
from torch_cfd.initial import white_spectrum
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.solver import trajectory

GUIDE_TOLERANCE = 1e-3
"""For a first forecast, which only has to show the speeds and the scales to come."""
RANDOM_MEMBERS = 6
NEW_IN_POINT_SAMPLES = 0.5
"""The share of the last innovation that comes anew. Point samples also show the hidden scales' old errors."""
LEFT_BY_THE_FIT = 0.7
"""The share of a filter's noise that is left if its first state is fitted too. Both were set on Kolmogorov flow."""
GRID_SHARE = 0.3
"""The forecast's grid is fine enough when its error is below this share of the data's."""
STEP_SHARE = 0.01
"""The time steps' error over an interval, as a share of the least error of any frame."""
TAIL_SHARE = 0.3
"""A grid's error is not measured if its tail is below this share of the error allowed."""
OWN_GRID_ERROR = 1e-3
"""Exact frames are refined on their own grid as long as its error stays below this."""
LARGEST_RATIO = 0.7
"""A finer grid is taken to leave at most this share of a coarser one's error."""
LARGEST_ERROR = 2.0
"""Two flows of one size cannot be further apart."""


class Outlook(NamedTuple):
    """The problem that tuning should solve, and the error that no tuning can remove.

    Attributes:
        level: The equation on the chosen grid, with steps from the last known frame through the future ones.
        state: (field, *modes) at the last known frame.
        floor: (time,): the relative distance of the future frames from the real flow, on the frames' grid.
    """

    level: Level
    state: Tensor
    floor: Tensor


@torch.no_grad()
def outlook(recovery: Recovery, times: np.ndarray, tolerance: float, fixed_grid: bool) -> Outlook:
    """Carry what is uncertain about a recovered state into the future.

    Args:
        recovery: The state, and how it was found.
        times: The last known frame's, and the future ones.
        tolerance: No finer grid is sought for errors below this.
        fixed_grid: Whether to stay on the recovery's grid.
    """
    status("estimating the error")
    sweep = recovery.sweep
    state = sweep.states[-1]
    probe_flow = recovery.probe.flow
    if not sweep.observations.tests:
        probe_flow = _twice_as_fine(recovery.flow, probe_flow)
    probe = guided_level(probe_flow, state, times)
    floor = _data_error(recovery, probe)

    allowed = (GRID_SHARE * floor).clamp(min=tolerance)
    if recovery.keeps_last_frame:
        allowed = allowed.clamp(min=OWN_GRID_ERROR)
    accuracy = STEP_SHARE * max(floor.min().item(), tolerance, EXACT_MISFIT)
    if not recovery.keeps_last_frame:  # otherwise tuning measures its steps' error itself
        floor = floor.hypot(accuracy * torch.arange(1, len(floor) + 1).sqrt())
    ladder = Ladder(recovery.flow, sweep.sampling, state, probe, accuracy)
    level = ladder.level(sweep.level.grid)
    if recovery.native:
        return Outlook(level, state, floor)
    level, grid_error = ladder.climb(level, allowed, recovery.level_work, fixed_grid)
    return Outlook(level, level.admit(state), floor.hypot(grid_error).clamp(max=LARGEST_ERROR))


def guided_level(flow: Equation, state: Tensor, times: np.ndarray) -> Level:
    """A level through `times`, whose steps suit the forecast from `state` (field, *any modes)."""
    state = flow.constrained(flow.grid.retain(state))
    blocks = trajectory(Integrator(flow, state), state, times, None, float(times[0]), GUIDE_TOLERANCE)
    return Level(flow, times, torch.cat([block.frames[0] for block in blocks]))


def distance(frames: Tensor, reference: Tensor) -> Tensor:
    """The relative L² distance (time,) in float64 on the CPU, between fields (time, ...). A blow-up is the largest."""
    sizes = torch.linalg.vector_norm(reference.flatten(1), dim=1, dtype=torch.float64)
    sizes = sizes.clamp(min=max(1e-12 * sizes.max().item(), 1e-150))
    size = frames_per_piece(reference)
    differences = (own - other for own, other in zip(frames.split(size), reference.split(size)))
    norms = [torch.linalg.vector_norm(piece.flatten(1), dim=1, dtype=torch.float64) for piece in differences]
    return (torch.cat(norms) / sizes).nan_to_num(LARGEST_ERROR).cpu()


class Ladder:
    """Forecasts from one state on finer and finer grids.

    Args:
        flow: The equation, on the frames' grid.
        sampling: How the frames come from the flow.
        state: (field, *any modes).
        probe: A level through the future times, whose guide bounds the steps.
        accuracy: The time steps' error over an interval.
    """

    def __init__(self, flow: Equation, sampling: Sampling, state: Tensor, probe: Level, accuracy: float) -> None:
        self.flow = flow
        self.sampling = sampling
        self.state = state
        self.probe = probe
        self.accuracy = accuracy

    def level(self, grid: Grid) -> Level:
        """The solver on `grid`."""
        level = Level(on_grid(self.flow, grid), self.probe.times, self.probe.guide)
        return level.accurate(self.probe.guide[-1], self.sampling.grid, self.accuracy)

    def climb(self, level: Level, allowed: Tensor, work: float, fixed: bool) -> tuple[Level, Tensor]:
        """The first level from `level` on whose error is within `allowed` (time,), and that error (time,).

        Args:
            level: The coarsest to consider.
            allowed: The error that does not matter.
            work: No level is costlier. The error of the last is then extrapolated from a coarser one's.
            fixed: Only measure `level`'s error.
        """
        forecast = self._forecast(level)
        coarser = (self.probe.grid, self.probe.guide[1:])
        for grid in finer_grids(self.flow, level.grid):
            if (level.grid.tail(forecast).amax(1).cpu() < TAIL_SHARE * allowed).all():
                return level, torch.zeros_like(allowed)
            finer = self.level(grid)
            if finer.work > work:
                break
            status(f"forecasting on {' × '.join(map(str, grid.shape))}")
            finer_forecast = self._forecast(finer)
            error = self._remainder(level.grid, forecast, finer.grid, finer_forecast)
            if fixed or (error <= allowed).all():
                return level, error
            coarser = (level.grid, forecast)
            level = finer
            forecast = finer_forecast
        return level, self._extrapolated(level, forecast, *coarser)

    def _forecast(self, level: Level) -> Tensor:
        return level.run(level.admit(self.state[None]))[0]

    def _ratio(self, grid: Grid, forecast: Tensor, finer: Grid, finer_forecast: Tensor) -> float:
        """The finer grid's error as a share of the other's, from their tails."""
        share = finer.tail(finer_forecast).max() / grid.tail(forecast).max()
        order = 1 if self.sampling.points else 2
        return min(share.nan_to_num(1.0).item() ** order, LARGEST_RATIO)

    def _remainder(self, grid: Grid, forecast: Tensor, finer: Grid, finer_forecast: Tensor) -> Tensor:
        """The error of `forecast`, from its difference to a finer one that has an error too."""
        difference = distance(self.sampling.observe(forecast), self.sampling.observe(finer_forecast))
        return difference / (1 - self._ratio(grid, forecast, finer, finer_forecast))

    def _extrapolated(self, level: Level, forecast: Tensor, grid: Grid, coarse_forecast: Tensor) -> Tensor:
        if math.prod(grid.spectral_shape) >= math.prod(level.grid.spectral_shape):
            if next(finer_grids(self.flow, self.flow.grid), None) is None:
                return torch.zeros(len(forecast), dtype=torch.float64)  # the equation is this grid's alone
            grid = level.grid.resized([max(4, 3 * n // 4) for n in level.grid.shape])
            coarse_forecast = self._forecast(self.level(grid))
        arguments = (grid, coarse_forecast, level.grid, forecast)
        return self._remainder(*arguments) * self._ratio(*arguments)


def _twice_as_fine(flow: Equation, fallback: Equation) -> Equation:
    grids = finer_grids(flow, fallback.grid)
    grid = next((grid for grid in grids if grid.shape[0] >= 2 * flow.grid.shape[0]), None)
    return fallback if grid is None else flow.on(grid)


def _data_error(recovery: Recovery, future: Level) -> Tensor:
    """Forecast from the state and from others that the frames allow as well, and add up the spread (time,)."""
    sweep = recovery.sweep
    base = future.admit(sweep.states[-1:])
    cheap = sweep.but(level=recovery.probe)
    changes = [torch.zeros_like(base)]
    if recovery.earlier_start is not None:
        changes.append(cheap.but(start=recovery.earlier_start).states[-1:] - cheap.states[-1:])
    tests = len(sweep.observations.tests)
    # A few misfits cannot show all that the first frame hid, and a single one not how fast that is forgotten.
    hides_scales = tests == 0 or (tests < FEWEST_TESTS and recovery.probe.grid != recovery.flow.grid)
    if hides_scales:
        changes.append(future.admit(_hidden_scales(cheap, future)) / math.sqrt(RANDOM_MEMBERS))
    if sweep.gain < 1:
        changes.append(_noise_in_state(cheap) / math.sqrt(RANDOM_MEMBERS))
    forecasts = list(future.run(base + torch.cat([future.admit(change) for change in changes])))

    if sweep.gain == 1 and (tests > 1 or not hides_scales):
        forecasts.append(_with_lasting_misfit(sweep, future, base))
    for flow, stretch in recovery.alternatives:
        times = future.times[0] + stretch * (future.times - future.times[0])
        forecasts.append(future.with_equation(flow, times).run(base)[0])
    reference, *others = (sweep.sampling.observe(forecast) for forecast in forecasts)
    return torch.stack([distance(other, reference) for other in others]).norm(dim=0).clamp(max=LARGEST_ERROR)


def _with_lasting_misfit(sweep: Sweep, future: Level, base: Tensor) -> Tensor:
    """The forecast if the last innovation kept coming at every frame, and kept shrinking as it has been."""
    observations = sweep.observations
    recent = observations.tests[-RECENT_FRAMES:]
    first, last = observations.misfits(sweep.innovations)[[recent[0], recent[-1]]]
    decay = (last / first) ** (1 / (recent[-1] - recent[0])) if last < first else 1.0
    kick = future.admit(sweep.increment(sweep.innovations[recent[-1]], recent[-1])) / (1 - observations.missing)
    if sweep.sampling.points:
        kick = NEW_IN_POINT_SAMPLES * kick
    kicks = torch.stack([decay ** (index + 1) * kick for index in range(len(future.intervals))])
    return future.run(base, kicks[None])[0]


def _noise_in_state(sweep: Sweep) -> Tensor:
    """Changes (member, field, *modes) of the last state, from fresh noise with the spectrum of the innovations."""
    observations = sweep.observations
    grid = observations.grid
    tests = observations.tests
    power = squared_magnitude(grid.to_spectral(sweep.innovations[tests[len(tests) // 2 :]])).mean(0)
    # Sparse frames are taken as whole ones with as much more noise as leaves each mode equally uncertain.
    power = shell_means(grid, power) * (1 - sweep.gain) / (1 - observations.missing) ** 2
    frames = len(observations.frames)
    noise = grid.to_physical(_random_spectra(grid, power, RANDOM_MEMBERS * frames)).unflatten(0, (-1, frames))

    twin = sweep.twin()
    starts = twin.start.expand(RANDOM_MEMBERS, *twin.start.shape)
    changes = twin.run(starts, offsets=noise)[1][:, -1] - twin.states[-1]
    if not sweep.fitted:
        return changes
    if sweep.gain:  # without a gain, the filter above is already the best that can be done
        changes = LEFT_BY_THE_FIT * changes
    # The fit keeps noise out of the modes that the flow hardly has.
    prior = prior_power(sweep)
    return changes * (prior / (prior + sweep.level.grid.retain(power) / frames)).sqrt()


def _hidden_scales(sweep: Sweep, future: Level) -> Tensor:
    """Changes (member, field, *modes) of the last state, from random scales that the first frame cannot see.

    They are as strong as the forecast makes them.
    """
    power = shell_means(future.grid, squared_magnitude(future.guide)).amax(0)
    spectra = _random_spectra(future.grid, power, RANDOM_MEMBERS)
    seen = sweep.sampling.observe(spectra)
    present = sweep.observations.present
    hidden = spectra - sweep.sampling.lift(seen if present is None else seen * present[0], future.grid)
    if not sweep.observations.tests:
        return hidden
    return sweep.run(sweep.level.admit(sweep.start[None]) + sweep.level.admit(hidden))[1][:, -1] - sweep.states[-1]


def _random_spectra(grid: Grid, power: Tensor, count: int) -> Tensor:
    """Seeded spectra (count, field, *modes) of real fields whose expected |mode|² is `power` (field, *modes)."""
    white = white_spectrum(grid, 0, count * len(power)).unflatten(0, (count, -1))
    return white.to(power.device, power.dtype.to_complex()) * power.sqrt()
