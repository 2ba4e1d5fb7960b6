"""Fit the first state so that the sweep from it misses the frames least."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from finetune.history.sweeps import Sweep
from finetune.status import status
from torch_cfd.grid import Grid, squared_magnitude
from torch_cfd.shells import Shells

CLEAN_DAMPING = 10.0
"""Clean frames leave most hidden modes free, and the first steps decide those. Dividing the misfit's curvature by the
square of this makes the steps follow the flow's own spectrum, which gives the likeliest of the states that fit."""
NOISE_MARGIN = 2.0
"""A shell of the first frame counts as signal as far as it exceeds this many times the noise's power."""
WEAKEST_MODE = 1e-16
"""The prior's least power, as a share of its largest."""
NEGLIGIBLE_GAIN = 0.01
"""The fit ends when a step lowers χ²/2 by less."""
LBFGS_MEMORY = 20
BLOWN_UP = 1e6
"""What a trial step that blew up costs, as a multiple of the first cost."""


def prior_power(sweep: Sweep) -> Tensor:
    """The expected |mode|² (field, *modes) of the first state: that of the sweep's forecasts, averaged over shells."""
    grid = sweep.level.grid
    observations = sweep.observations
    forecasts = sweep.forecasts[1:]
    first = shell_means(grid, squared_magnitude(grid.retain(observations.spectra[0])))
    noise = (sweep.misfit * observations.sizes) ** 2 * observations.frames.shape[1] / observations.counts[0]
    power = torch.maximum(shell_means(grid, squared_magnitude(forecasts).mean(0)), first - NOISE_MARGIN * noise)
    return torch.maximum(power, WEAKEST_MODE * observations.sizes**2)


def shell_means(grid: Grid, power: Tensor) -> Tensor:
    """Replace each entry of `power` (..., *modes) by the mean over its shell."""
    shells = Shells.uniform(grid.wavenumber_squared().sqrt(), 2 * math.pi / min(grid.length))
    counts = shells.sum_with_rest(power.new_ones(grid.spectral_shape)).clamp(min=1)
    return shells.spread(shells.sum_with_rest(power) / counts)


def fit_start(sweep: Sweep, prior: Tensor, frames: int, evaluations: int, free: Tensor | None) -> tuple[Sweep, int]:
    """Minimise χ² of the innovations plus that of the first state under its prior, by L-BFGS.

    Args:
        sweep: Its start is the first guess, and its gain stays. The gain keeps a chaotic flow's gradients bounded.
        prior: `prior_power`.
        frames: How many of the first frames to fit.
        evaluations: The most gradients to take.
        free: (pattern, time, field, *shape): changes of the innovations that cost nothing, since a parameter that is
            fitted afterwards can undo them.

    Returns:
        The sweep from the best start, and the number of gradients taken.
    """
    problem = _Problem(sweep, prior, frames, free)
    optimizer = torch.optim.LBFGS(
        [problem.unknowns],
        max_iter=1,
        max_eval=evaluations,
        tolerance_grad=0,
        tolerance_change=NEGLIGIBLE_GAIN,
        history_size=LBFGS_MEMORY,
        line_search_fn="strong_wolfe",
    )
    closure = problem.closure(evaluations)
    settings = optimizer.param_groups[0]
    try:
        # L-BFGS divides its first step by the gradient's 1-norm, but the preconditioner has scaled that step already.
        closure()
        settings["lr"] = max(1.0, problem.gradient.abs().sum().item()) / problem.damping**2
        optimizer.step(closure)
        settings.update(lr=1.0, max_iter=evaluations)
        optimizer.step(closure)
    except StopIteration:
        pass
    return sweep.but(start=problem.best_start), problem.evaluations


class _Problem:
    """The cost, as a function of a white field that the preconditioner turns into a change of the first state."""

    def __init__(self, sweep: Sweep, prior: Tensor, frames: int, free: Tensor | None) -> None:
        self.sweep = sweep
        self.frames = frames
        self.grid = sweep.level.grid
        self.guess = sweep.level.admit(sweep.start[None])
        self.damping = CLEAN_DAMPING if sweep.is_clean else 1.0
        self.unit = sweep.observations.recent_misfit(sweep.innovations[:frames])
        self.prior_weights = (1 - sweep.gain) * self.grid.multiplicity().to(prior) / prior
        self.free = None if free is None else torch.linalg.qr(free[:, :frames].flatten(1).T).Q
        self.scales = (1 / prior + self._curvature() / self.damping**2).rsqrt() * math.prod(self.grid.shape) ** 0.5
        self.unknowns = prior.new_zeros((1, len(prior), *self.grid.shape), requires_grad=True)
        self.gradient = torch.zeros_like(self.unknowns)
        self.evaluations = 0
        self.best_start = self.guess[0]
        self._best_cost = math.inf
        self._last: tuple[Tensor, Tensor] | None = None

    def closure(self, most: int) -> Callable[[], Tensor]:
        """What L-BFGS calls. It raises StopIteration after `most` gradients."""

        def evaluate() -> Tensor:
            if self._last is None or not torch.equal(self._last[0], self.unknowns):
                if self.evaluations >= most:
                    raise StopIteration
                status(f"fitting the first state, {self.evaluations + 1} of at most {most}")
                self._last = self.unknowns.detach().clone(), self._cost()
            self.unknowns.grad = self.gradient
            return self._last[1]

        return evaluate

    @torch.enable_grad()
    def _cost(self) -> Tensor:
        self.evaluations += 1
        start = self.guess + self.sweep.level.flow.constrained(self.scales * self.grid.to_spectral(self.unknowns))
        implausibility = (squared_magnitude(start) * self.prior_weights).double().sum()
        cost = (self._residuals(start).double().square().sum() + implausibility) / 2
        if not cost.isfinite():
            self.gradient = torch.zeros_like(self.gradient)
            return cost.new_tensor(BLOWN_UP * self._best_cost)
        (self.gradient,) = torch.autograd.grad(cost, self.unknowns)
        if cost < self._best_cost:
            self._best_cost = cost.item()
            self.best_start = start.detach()[0]
        return cost.detach()

    def _residuals(self, start: Tensor) -> Tensor:
        innovations, _ = self.sweep.run(start, self.frames)
        residuals = self.sweep.observations.comparable(innovations).flatten() / self.unit
        return residuals if self.free is None else residuals - self.free @ (residuals @ self.free)

    @torch.enable_grad()
    def _curvature(self) -> Tensor:
        """The diagonal (field, *modes) of the misfit's Hessian, from one random probe averaged over shells."""
        start = self.guess.clone().requires_grad_()
        residuals = self._residuals(start)
        probe = torch.randn(len(residuals), generator=torch.Generator().manual_seed(0)).to(residuals)
        (gradient,) = torch.autograd.grad(residuals, start, probe)
        return shell_means(self.grid, squared_magnitude(gradient[0] / self.grid.multiplicity().to(residuals)))
