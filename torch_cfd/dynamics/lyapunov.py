"""Lyapunov exponents, from perturbations that are carried along a trajectory and kept orthonormal."""

import math
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from torch_cfd._support.memory import require_memory
from torch_cfd.dynamics.pieces import Pacer, Piece, require_tolerance, warn_of_tail
from torch_cfd.equations.base import Equation
from torch_cfd.errors import InputError
from torch_cfd.grid import as_tensor
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.resolution import TailWatch
from torch_cfd.stepping.schedule import Block
from torch_cfd.stepping.solver import working_bytes
from torch_cfd.stepping.stability import Stability

SECTIONS = 16
"""The averaging time is split into so many, whose scatter gives the uncertainty."""
WARMUP_SHARE = 0.25
"""Of the averaging time, by default."""
MOST_STEPS = 64
"""Between two orthonormalisations."""
DIGITS_LOST = 1 / 3
"""The share of the precision's digits that a perturbation may lose to faster ones before it is orthonormalised."""
SMALLEST_STEP = 2.0**-32
"""As a share of a section. A run that fails at such steps has blown up."""
ROUND_OFF = 64
"""A tolerance below so many ε could never be met."""


@dataclass(frozen=True)
class LyapunovSpectrum:
    """What `lyapunov_spectrum` returns.

    Attributes:
        exponents: (count,) in float64, the largest first, per unit of time.
        uncertainty: (count,), their standard errors, from 16 equal sections of the run.
        vectors: (count, *field_shape), the last perturbations. They are orthogonal, with a mean square of 1.
        final: (*field_shape), the flow at the end.
    """

    exponents: Tensor
    uncertainty: Tensor
    vectors: Tensor
    final: Tensor

    @property
    def dimension(self) -> float:
        """The attractor's dimension by Kaplan and Yorke. NaN if there are too few exponents for a negative sum."""
        total = 0.0
        for index, exponent in enumerate(self.exponents.tolist()):
            if total + exponent < 0:
                return index + total / -exponent
            total += exponent
        return math.nan


@torch.no_grad()
def lyapunov_spectrum(
    flow: Equation,
    initial: Tensor,
    duration: float,
    count: int = 1,
    *,
    warmup: float | None = None,
    t0: float = 0.0,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> LyapunovSpectrum:
    """The largest Lyapunov exponents of one trajectory, by the method of Benettin et al.

    Args:
        flow: Any equation.
        initial: The fields at `t0`, (*flow.field_shape).
        duration: The time over which the growth is averaged.
        count: How many exponents.
        warmup: The time before that, in which the flow and the perturbations settle. By default it is a quarter
            of `duration`.
        t0: The time of `initial`.
        tolerance: The relative error that the steps may add to the flow and to a perturbation between two
            orthonormalisations.
        seed: That of the first perturbations.
    """
    require_tolerance(tolerance)
    warmup = WARMUP_SHARE * duration if warmup is None else warmup
    if not (0 < duration < math.inf and 0 <= warmup < math.inf):
        raise InputError(f"duration must be positive, and warmup 0 or more; got {duration} and {warmup}")
    field = as_tensor(initial)
    state = flow.to_state(field, "the initial field")
    if field.shape != flow.field_shape or not field.isfinite().all():
        raise InputError(f"the initial field must be one finite sample of the shape {flow.field_shape}")
    bundle = _Bundle(flow, state, count, seed, tolerance)
    if warmup:
        bundle.cross(t0, t0 + warmup)
    section = duration / SECTIONS
    watch = TailWatch(flow, state[None])
    growths = []
    for index in range(SECTIONS):
        start = t0 + warmup + index * section
        growths.append(bundle.cross(start, start + section))
        watch.see(Block(None, 0, bundle.state[None, None]))
    warn_of_tail(watch)
    rates = torch.stack(growths) / section
    exponents, order = rates.mean(0).sort(descending=True)
    uncertainty = rates.std(0)[order] / math.sqrt(SECTIONS)
    vectors = flow.to_field(bundle.directions)[order]
    return LyapunovSpectrum(exponents, uncertainty, vectors, flow.to_field(bundle.state))


class _Bundle:
    """A `state` (field, *modes), and orthonormal `directions` (count, field, *modes) beside it."""

    flow: Equation
    state: Tensor
    directions: Tensor
    eps: float
    tolerance: float
    integrator: Integrator
    stability: Stability
    pacer: Pacer

    def __init__(self, flow: Equation, state: Tensor, count: int, seed: int, tolerance: float) -> None:
        freedoms = _degrees_of_freedom(flow)
        if not isinstance(count, Integral) or not 1 <= count <= freedoms:
            raise InputError(f"count must be a whole number from 1 to the flow's {freedoms} unknowns; got {count!r}")
        if not state.is_cuda:
            size = 2 * state.real.itemsize * math.prod(flow.field_shape)
            require_memory(working_bytes(flow.grid, count * size, size), f"{count} Lyapunov exponents")
        self.flow = flow
        self.state = state
        self.eps = torch.finfo(state.dtype).eps
        self.tolerance = max(tolerance, ROUND_OFF * self.eps)
        self.integrator = Integrator(flow, state)
        self.stability = Stability(self.integrator)
        self.directions, _ = self._orthonormal(_first_directions(flow, count, seed).to(state))
        first_step = float(self.stability.largest_step(state[None])[0])
        self.pacer = Pacer(first_step, self.integrator.stepper.order, MOST_STEPS)

    def cross(self, start: float, end: float) -> Tensor:
        """Move on from the time `start` to `end`. Returns the logarithm (count,) of each direction's growth."""
        total = torch.zeros(len(self.directions), dtype=torch.float64, device=self.state.device)
        for piece in self.pacer.pieces(start, end):
            if piece.dt < SMALLEST_STEP * (end - start):
                raise self.stability.blow_up(0, piece.time, self.state, piece.dt)
            states, images = self._advanced(self.directions, piece.time, piece.dt, piece.steps)
            directions, growth = self._orthonormal(images)
            # A direction drowns in the round-off of the fastest, and of its own start.
            lost = (growth.max().clamp(min=0) - growth.min()).nan_to_num(math.inf).item()
            allowed = -DIGITS_LOST * math.log(self.eps)
            if lost > allowed:
                self._shorten(piece)
            elif self.pacer.accepts(piece, self._difference(states[0], images, piece)):
                self.state = states[0]
                self.directions = directions
                total += growth
                if lost < allowed / 4:
                    self.pacer.most_steps = min(MOST_STEPS, 2 * self.pacer.most_steps)
                elif piece.steps == 2:  # a longer step would lose too much again
                    self.pacer.dt = min(self.pacer.dt, piece.dt)
        return total

    def _shorten(self, piece: Piece) -> None:
        """Halve the next piece: by its number of steps, or else by its step."""
        self.pacer.most_steps = max(2, piece.steps // 2)
        self.pacer.dt = piece.dt if piece.steps > 2 else piece.dt / 2

    def _advanced(self, directions: Tensor, time: float, dt: float, steps: int) -> tuple[Tensor, Tensor]:
        return self.integrator.advance_tangent(self.state.expand_as(directions), directions, time, dt, steps)

    def _difference(self, state: Tensor, images: Tensor, piece: Piece) -> float:
        """What steps twice as long change in the state and in the first and last directions, over what is allowed."""
        probes = sorted({0, len(images) - 1})
        states, coarse = self._advanced(self.directions[probes], piece.time, 2 * piece.dt, piece.steps // 2)
        fine = torch.cat([state[None], images[probes]]).flatten(1)
        changes = torch.cat([states[:1], coarse]).flatten(1) - fine
        sizes = fine.norm(dim=1).clamp(min=math.sqrt(torch.finfo(fine.dtype).tiny))
        return (changes.norm(dim=1) / sizes).max().item() / self.tolerance

    def _orthonormal(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Gram–Schmidt in the mean over space, and the logarithm of each direction's new part.

        It goes through physical space, which drops what round-off has added that no real, admissible field holds.
        """
        flow = self.flow
        fields = flow.to_field(_admissible(flow, directions))
        unit = math.sqrt(math.prod(flow.grid.shape))
        basis, triangle = torch.linalg.qr(fields.flatten(1).T)
        growth = (triangle.diagonal().double().abs() / unit).log()
        return flow.to_state(unit * basis.T.reshape(fields.shape)), growth


def _admissible(flow: Equation, directions: Tensor) -> Tensor:
    """`directions` (count, field, *modes) under the equation's constraint, and without a mean vorticity."""
    directions = flow.constrained(directions).clone()
    for name, kind in flow.kinds.items():
        if kind == "vorticity":
            flow.part(directions, name)[..., 0, 0] = 0
    return directions


def _degrees_of_freedom(flow: Equation) -> int:
    """The rank of `_admissible`, which projects mode by mode: the sum of its diagonal."""
    grid = flow.grid
    units = torch.eye(flow.fields, dtype=torch.complex128).view(flow.fields, flow.fields, *[1] * grid.ndim)
    diagonal = _admissible(flow, units.expand(-1, -1, *grid.spectral_shape)).diagonal().real.sum(-1)
    return round((diagonal * grid.multiplicity()).sum().item())


def _first_directions(flow: Equation, count: int, seed: int) -> Tensor:
    """Random spectra (count, field, *modes). They lean to the large scales, where the unstable directions lie."""
    grid = flow.grid
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn((count, flow.fields, *grid.shape), generator=generator, dtype=torch.float64)
    return grid.to_spectral(noise) / (1 + torch.as_tensor(sum(m**2 for m in grid.modes()))).sqrt()
