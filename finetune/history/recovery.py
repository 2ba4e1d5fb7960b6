"""Find the sampling, the gain, the grid and the first state under which the solver best predicts each next frame."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finetune.history import checks
from finetune.history.gains import BETTER, gain_after_fit, is_still_falling, with_best_gain
from finetune.history.levels import Level, finer_grids
from finetune.history.observations import FEWEST_TESTS, Observations
from finetune.history.parameters import Parameters
from finetune.history.recovered import NEARLY_EXACT, Recovery
from finetune.history.sampling import Sampling
from finetune.history.sweeps import Sweep
from finetune.history.variational import fit_start, prior_power
from finetune.settings import History
from finetune.smaller import on_grid
from finetune.status import status
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.stated import FORCING, SPACING, Stated

logger = logging.getLogger(__name__)

# Work is `Level.work` for each of the frames' points, so that results never depend on the clock.
PROBE_WORK = 950
"""A level up to this cost is swept many times: to compare hypotheses, to fit and to estimate errors."""
LEVEL_WORK = 10_000
"""The costliest level."""
FIT_WORK = {"clean": 28_000, "noisy": 18_000}
"""All the gradients of the fit together. Clean frames gain from further ones for longer."""
MOST_GRADIENTS = 450
OPENING_GRADIENTS = 18
"""For a fit of the first frames alone, which only shortens the time that the hidden scales take to fall in."""
FIT_ROUNDS = 4

SINGLE_PRECISION_RANGE = 1e6
"""And so it is for fields beyond this factor from 1, whose squares and prior would leave single precision's range."""
GRID_SHARE = 0.03
"""The ladder ends where the grid's error is below this share of the misfit."""
STEP_SHARE = 0.003
"""The time steps' error over an interval, as a share of the misfit."""
NO_FIT_ALLOWANCE = 20.0
FIRST_MISFIT = 1e-2
"""The first sweep's steps are chosen for at most this misfit."""
COARSER_WINS = 0.95
"""Of two grids the finer is taken, unless the coarser has at most this share of its misfit."""
OWN_GRID_LOSES = 0.99
"""But the frames' own grid is left only for one with at most this share of its misfit."""
PARAMETER_UPDATES = {"cheap": 8, "costly": 1}


def recover(flow: Equation, observations: Observations, options: History, misfit: float) -> Recovery:
    """Recover the flow behind the known frames.

    Args:
        flow: The equation of one trajectory, on the frames' grid.
        observations: The frames, in float64.
        options: What is stated of them.
        misfit: Their `checks.last_step_misfit`.

    Raises:
        InputError: The frames do not satisfy the equation.
    """
    if not _needs_double_precision(observations, misfit):
        observations = observations.to(torch.float32)
    search = _Search(flow, observations, options)
    sweep = search.first_sweep(misfit)
    if not observations.tests:
        return Recovery(flow, sweep, sweep.level, search.work(LEVEL_WORK))

    sweep = search.climb(search.explore(sweep, sweep.level), PROBE_WORK, None)
    probe = sweep.level
    search.check(sweep, probe, settled=False)
    sweep = search.fit(sweep)
    probe = sweep.level
    sweep = search.climb(sweep, LEVEL_WORK, probe)
    return search.result(search.with_faint_noise(sweep, probe), probe)


def level_work(flow: Equation, options: History, work: float = LEVEL_WORK) -> float:
    """The `Level.work` that `work` for each point of the frames comes to."""
    return work * options.effort * math.prod(flow.grid.shape) / flow.fields


class _Search:
    """The steps of `recover`. Each takes the best sweep so far, and returns a better one."""

    def __init__(self, flow: Equation, observations: Observations, options: History) -> None:
        self.flow = flow
        self.observations = observations
        self.options = options
        if options.fit and not observations.tests:
            raise InputError("fit needs two or more known frames")
        # A lone frame has no spacing, and nothing reads the one that stands in for it.
        stated = Stated(flow, observations.times if observations.tests else np.arange(2.0))
        self.parameters = Parameters(stated)
        self.names = _names_to_fit(options.fit, stated)
        self.noise = 0.0 if options.sampling == "exact" else options.noise
        self.native = False
        self.fitted_every_frame = False
        self.earlier_start: Tensor | None = None

    def work(self, per_point: float) -> float:
        return level_work(self.flow, self.options, per_point)

    def first_sweep(self, misfit: float) -> Sweep:
        observations = self.observations
        grid = self.flow.grid if self.options.fine_grid is None else self._stated_grid(self.options.fine_grid)
        # Nearly exact frames will not be fitted any closer, so their sweep can take longer steps.
        expected = NO_FIT_ALLOWANCE * misfit if misfit < NEARLY_EXACT else min(misfit, FIRST_MISFIT)
        level = self._level(grid, observations.spectra[-1], expected)
        points = self.options.sampling == "points" or (not observations.tests and self._may_be_points())
        return Sweep(observations, level, Sampling(observations.grid, points), observations.spectra[0])

    def explore(self, sweep: Sweep, probe: Level) -> Sweep:
        """The best parameters, sampling and gain on a sweep's level."""
        if self._may_be_points() and sweep.level.grid != self.flow.grid:
            other = sweep.but(sampling=Sampling(self.observations.grid, not sweep.sampling.points))
            sweep = other if other.misfit < BETTER * sweep.misfit else sweep
        sweep = self._with_best_parameters(sweep, probe)
        if sweep.level.grid != self.flow.grid and sweep.grid_error > sweep.misfit:
            return sweep if sweep.gain == 1 else sweep.but(gain=1.0)  # this grid's own error would pass for noise
        return with_best_gain(sweep, self.noise)

    def with_faint_noise(self, sweep: Sweep, probe: Level) -> Sweep:
        """Look for noise that the probe's own error hid, if the misfit has stopped falling on a finer level."""
        if sweep.level is probe or sweep.gain < 1 or is_still_falling(sweep) or self.fitted_every_frame:
            return sweep
        noisy = with_best_gain(sweep.but(fitted=False), self.noise)
        return noisy if noisy.gain < 1 else sweep

    def climb(self, sweep: Sweep, work: float, probe: Level | None) -> Sweep:
        """Go up the ladder while the grid's error matters. Without a `probe`, `explore` every rung."""
        if self.options.fine_grid is not None or self.options.sampling == "exact":
            return sweep
        best = sweep
        for grid in finer_grids(self.flow, sweep.level.grid):
            if self.native or sweep.grid_error < GRID_SHARE * sweep.misfit:
                break
            level = self._level(grid, sweep.states[-1], sweep.misfit)
            if level.work > self.work(work):
                break
            status(f"trying {' × '.join(map(str, grid.shape))}")
            sweep = sweep.but(level=level)
            sweep = self.explore(sweep, level) if probe is None else self._with_best_parameters(sweep, probe)
            # A first state that was fitted to every frame suits its own grid, whatever the frames were computed on.
            coarser_wins = best.misfit < COARSER_WINS * sweep.misfit
            self.native = coarser_wins and not self.fitted_every_frame and checks.computed_on(best, sweep)
            if self.native:
                break
            if best.level.grid == self.flow.grid:
                helped = sweep.misfit < OWN_GRID_LOSES * best.misfit
                best = sweep if helped else best
            else:
                helped = sweep.misfit < COARSER_WINS * best.misfit
                best = best if coarser_wins else sweep
            if not helped and (probe is not None or best.misfit < NEARLY_EXACT):
                break
        return best

    def fit(self, sweep: Sweep) -> Sweep:
        """Fit the first state in rounds, between which the prior, the gain and the parameters follow it."""
        frames, remaining = self._fit_extent(sweep)
        if not frames:
            return sweep
        guess = sweep
        self.fitted_every_frame = frames == len(self.observations.frames)
        sweep = sweep.but(gain=gain_after_fit(sweep.gain), fitted=True)
        prior = prior_power(guess)
        for number in range(FIT_ROUNDS):
            free = self.parameters.sensitivities(sweep, self.names) if self.names else None
            start = sweep.start
            sweep, spent = fit_start(sweep, prior, frames, remaining if number else remaining // 3, free)
            self.earlier_start = start
            remaining -= spent
            gain = sweep.gain
            if self.fitted_every_frame:
                sweep = with_best_gain(self._with_best_parameters(sweep, sweep.level), self.noise)
                prior = prior_power(sweep)
            if remaining < FIT_ROUNDS or (number and gain == sweep.gain):
                break
        if sweep.misfit <= guess.misfit or (not self.fitted_every_frame and math.isfinite(sweep.misfit)):
            return sweep
        self.earlier_start = None
        return self.parameters.changed(guess, {})

    def check(self, sweep: Sweep, probe: Level, settled: bool) -> dict[str, float]:
        if not self.options.check:
            return {}
        checks.require_explained(sweep, self._fitted_flow(), settled=False)
        doubts = checks.require_right_numbers(sweep, self.parameters, probe, settled)
        if settled:
            checks.require_explained(sweep, self._fitted_flow(), settled=True)
        return doubts

    def result(self, sweep: Sweep, probe: Level) -> Recovery:
        stated = self.parameters.stated
        flow = self._fitted_flow()
        probe = sweep.level if probe.grid == sweep.level.grid else probe.with_equation(flow, probe.times)
        favoured = self.check(sweep, probe, settled=True)
        if not math.isfinite(sweep.misfit):
            raise InputError("the solver blows up between the known frames")
        others = [favoured] if favoured else []
        if self.names and sweep.gain < 1:
            others += self.parameters.uncertainties(sweep.but(level=probe))
        alternatives = []
        for values in others:
            stretch = values.get(SPACING, stated.values[SPACING]) / stated.values[SPACING]
            alternatives.append((stated.applied({**self.parameters.fitted, **values})[0], stretch))
        fitted = {"forcing" if name == FORCING else name: value for name, value in self.parameters.fitted.items()}
        work = self.work(LEVEL_WORK)
        return Recovery(flow, sweep, probe, work, self.native, self.earlier_start, alternatives, fitted)

    def _fit_extent(self, sweep: Sweep) -> tuple[int, int]:
        """How many frames to fit, if any, and with how many gradients."""
        observations = self.observations
        frames = len(observations.frames)
        most = MOST_GRADIENTS
        if sweep.is_clean:
            if sweep.level.grid == self.flow.grid or len(observations.tests) < FEWEST_TESTS:
                return 0, 0
            # A frame that is already met to within this grid's own error has nothing to teach.
            met = observations.misfits(sweep.innovations)[2:] < sweep.grid_error
            if met.any():
                frames = 2 + int(met.argmax())
                most = OPENING_GRADIENTS
        work = self.work(FIT_WORK["clean" if sweep.is_clean else "noisy"])
        affordable = work * (len(observations.frames) - 1) / (sweep.level.work * (frames - 1))
        gradients = int(min(affordable, most * self.options.effort))
        return (frames, gradients) if gradients >= 2 * FIT_ROUNDS else (0, 0)

    def _fitted_flow(self) -> Equation:
        return self.parameters.stated.applied(self.parameters.fitted)[0]

    def _level(self, grid: Grid, state: Tensor, misfit: float) -> Level:
        observations = self.observations
        level = Level(on_grid(self._fitted_flow(), grid), observations.times, observations.spectra)
        return level.accurate(state, observations.grid, STEP_SHARE * max(misfit, checks.EXACT_MISFIT))

    def _stated_grid(self, sizes: Sequence[int]) -> Grid:
        own = self.flow.grid
        shape = tuple(sizes) * own.ndim if len(sizes) == 1 else tuple(sizes)
        if len(shape) != own.ndim or any(fine < n for fine, n in zip(shape, own.shape)):
            raise InputError(f"fine_grid must be at least the frames' {own.shape} on each axis; got {tuple(sizes)}")
        return own.resized(shape)

    def _may_be_points(self) -> bool:
        """Truncation leaves nothing at Nyquist, so without noise only point samples have values there."""
        observations = self.observations
        if self.options.sampling != "auto":
            return False
        if any(n % 2 for n in observations.grid.shape):
            return bool(observations.tests)
        nyquist = (observations.frames - observations.grid.to_physical(observations.spectra)) / observations.sizes
        return bool(nyquist.square().mean().sqrt() > checks.EXACT_MISFIT)

    def _with_best_parameters(self, sweep: Sweep, probe: Level) -> Sweep:
        if not self.names:
            return sweep
        updates = PARAMETER_UPDATES["cheap" if sweep.level.grid == probe.grid else "costly"]
        sweep, self.parameters.fitted = self.parameters.refit(sweep, self.names, probe, updates)
        return sweep


def _needs_double_precision(observations: Observations, misfit: float) -> bool:
    resolved = observations.grid.tail(observations.spectra).max() < checks.RESOLVED_TAIL
    extreme = observations.sizes.log().abs().max() > math.log(SINGLE_PRECISION_RANGE)
    return bool(misfit < NEARLY_EXACT or resolved or extreme)


def _names_to_fit(asked: Sequence[str], stated: Stated) -> list[str]:
    """The `Stated` names of what `fit` asks for."""
    names = []
    for name in dict.fromkeys(asked):
        if name == "forcing" and FORCING not in stated.values:
            logger.warning("the equation has no forcing, so there is no amplitude to fit")
        elif name == "forcing":
            names.append(FORCING)
        elif name in stated.values and name not in (SPACING, FORCING):
            names.append(name)
        else:
            choices = [other for other in stated.values if other not in (SPACING, FORCING)]
            raise InputError(f"cannot fit {name!r}; choose from {', '.join([*choices, 'forcing'])}")
    return names
