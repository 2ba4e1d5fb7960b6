"""Lagrangian tracers: points that move with the fluid."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_cfd._support.memory import require_memory
from torch_cfd.derivatives import is_transformed, records_graph
from torch_cfd.dynamics.interpolation import checked_points, interpolant
from torch_cfd.dynamics.pieces import Pacer, Piece, require_tolerance, warn_of_tail
from torch_cfd.equations.base import Equation
from torch_cfd.equations.quasi_geostrophic import Layered
from torch_cfd.errors import InputError
from torch_cfd.forcings.base import flat_batch
from torch_cfd.grid import as_tensor
from torch_cfd.kinematics import mean_flow_of, velocity_of
from torch_cfd.parameters import per_sample
from torch_cfd.stepping.integrator import Integrator
from torch_cfd.stepping.resolution import TailWatch
from torch_cfd.stepping.schedule import Block, Times, checked_times
from torch_cfd.stepping.solver import trajectory
from torch_cfd.stepping.stability import Stability
from torch_cfd.stepping.step_control import DEFAULT_TOLERANCE

ORDER = 4
MOST_STEPS = 16
MOST_MODES = 2**23
"""A piece has at most so many steps, and fewer where its frames of the flow would hold more modes than this."""
PROBES = 512
"""The steps are checked on at most so many tracers of each sample. Half of it exceeds `FEW_POINTS`, so that they are
interpolated as the others are.
"""
ROUND_OFF = 32
"""Positions that differ by so many ε of their size say nothing about the step."""


class Paths(NamedTuple):
    """What `advect` returns.

    Attributes:
        positions: (..., time, tracer, axis). They are not wrapped into the box, so their differences are distances.
        velocities: The tracers' velocities, of the same shape.
        fields: (..., time, *field_shape), as `solve` returns them.
    """

    positions: Tensor
    velocities: Tensor
    fields: Tensor


def advect(
    flow: Equation,
    initial: Tensor,
    positions: Tensor,
    times: Times,
    *,
    t0: float = 0.0,
    tolerance: float = DEFAULT_TOLERANCE,
    layer: int = 0,
) -> Paths:
    """Evolve a flow, and carry tracers along with it.

    Args:
        flow: An equation with a velocity.
        initial: The fields at `t0`, (..., *flow.field_shape).
        positions: The tracers at `t0`, (..., tracer, axis). Without batch dimensions, all samples share them.
        times: Absolute and increasing. They may include `t0`.
        t0: The time of `initial`.
        tolerance: As in `solve`. It also bounds the error that the steps add to a path, over its length.
        layer: The layer of a layered flow in which the tracers float.

    Returns:
        Tensors like `initial`, differentiable in it, in the positions, in the parameters and in the forcing.
    """
    require_tolerance(tolerance)
    times = checked_times(times, t0)
    field = as_tensor(initial)
    state = flow.to_state(field, "the initial field")
    if not field.isfinite().all():
        raise InputError("the initial field holds NaN or infinite values")
    carrier = _Carrier(Integrator(flow, state), layer, tolerance)
    batch_shape = carrier.integrator.sources.batch_shape
    state = flat_batch(flow, state)
    points = per_sample(checked_points(flow.grid, as_tensor(positions), field), 2, batch_shape, "`positions`")
    points = points.expand(len(state), -1, -1)
    if not field.is_cuda:
        require_memory(len(times) * (2 * points.nbytes + field.nbytes), f"{len(times)} frames of these tracers")

    stable = float(Stability(carrier.integrator).largest_step(state).min())
    pacer = Pacer(stable, ORDER, most_steps=max(2, min(MOST_STEPS, MOST_MODES // (2 * state.numel()))))
    watch = TailWatch(flow, state)
    frames = []
    for start, end in zip([t0, *times.tolist()], times.tolist()):
        if end > start:
            state, points = carrier.cross(state, points, start, end, pacer)
        speeds = interpolant(flow.grid, carrier.velocity(state), points.shape[1])(points) + carrier.stream
        frames.append((points, speeds, flow.to_field(state)))
        watch.see(Block(None, 0, state[:, None]))
    warn_of_tail(watch)
    stacked = [torch.stack(values, 1) for values in zip(*frames)]
    return Paths(*(values.reshape(*batch_shape, *values.shape[1:]) for values in stacked))


class _Carrier:
    """Moves points (sample, tracer, axis) by Runge–Kutta steps, through frames of the flow at each half step."""

    def __init__(self, integrator: Integrator, layer: int, tolerance: float) -> None:
        self.integrator = integrator
        self.flow = integrator.equation
        self.layer = layer
        self.tolerance = tolerance
        self.velocity(flat_batch(self.flow, integrator.sources.example).detach())  # refuses a missing layer at once
        stream = per_sample(_stream(self.flow, layer), 1, integrator.sources.batch_shape, "mean_flow")
        self.stream = stream[:, None].to(integrator.sources.example.real)

    def velocity(self, state: Tensor) -> Tensor:
        """The spectrum (row, axis, *modes) of the tracers' layer in `state` (row, field, *modes)."""
        flow = self.flow
        velocities = flow.advecting_velocity(state) if flow.momentum is None else velocity_of(flow, state)
        if velocities is None:
            raise InputError(f"{type(flow).__name__} has no velocity to carry tracers")
        layers = velocities.split(flow.grid.ndim, 1)
        if self.layer not in range(len(layers)):
            raise InputError(f"layer must be one of {list(range(len(layers)))}; got {self.layer!r}")
        return layers[self.layer]

    def cross(self, state: Tensor, points: Tensor, start: float, end: float, pacer: Pacer) -> tuple[Tensor, Tensor]:
        """The state and the points at `end`, from those at `start`."""
        for piece in pacer.pieces(start, end):
            states = self._states(state, piece)
            move = partial(self._moved, dt=piece.dt)
            if records_graph(states, points, self.stream) and not is_transformed():
                moved = checkpoint(move, states, points, use_reentrant=False)
            else:
                moved = move(states, points)
            if pacer.accepts(piece, self._difference(states, points, moved, piece)):
                state = states[:, -1]
                points = moved
        return state, points

    def _states(self, state: Tensor, piece: Piece) -> Tensor:
        """(sample, frame, field, *modes) at the start of `piece`, and after each half step."""
        times = piece.time + piece.dt / 2 * np.arange(2 * piece.steps + 1)
        parts: list[list[Tensor]] = [[] for _ in state]
        for samples, _, frames in trajectory(self.integrator, state, times, None, piece.time, self.tolerance):
            for sample, own in zip(samples or range(len(state)), frames):
                parts[sample].append(own)
        return torch.stack([torch.cat(own) for own in parts])

    def _moved(self, states: Tensor, points: Tensor, dt: float) -> Tensor:
        velocities = self.velocity(states.flatten(0, 1)).unflatten(0, states.shape[:2])
        fields = (interpolant(self.flow.grid, spectra, points.shape[1]) for spectra in velocities.unbind(1))
        before = next(fields)
        for middle, after in zip(fields, fields):
            first = before(points) + self.stream
            second = middle(points + dt / 2 * first) + self.stream
            third = middle(points + dt / 2 * second) + self.stream
            fourth = after(points + dt * third) + self.stream
            points = points + dt / 6 * (first + 2 * (second + third) + fourth)
            before = after
        return points

    @torch.no_grad()
    def _difference(self, states: Tensor, points: Tensor, moved: Tensor, piece: Piece) -> float:
        """How far steps twice as long put the probes from where they have `moved`, over what is allowed."""
        stride = math.ceil(points.shape[1] / PROBES)
        start = points.detach()[:, ::stride]
        end = moved.detach()[:, ::stride]
        coarse = self._moved(states.detach()[:, ::2], start, 2 * piece.dt)
        allowed = self.tolerance * (end - start).norm(dim=(1, 2))
        noise = ROUND_OFF * torch.finfo(end.dtype).eps * end.norm(dim=(1, 2)) / 2**ORDER
        return ((coarse - end).norm(dim=(1, 2)) / (allowed + noise + torch.finfo(end.dtype).tiny)).max().item()


def _stream(flow: Equation, layer: int) -> Tensor:
    """The uniform velocity (*batch, axis) in a `layer` of `flow`."""
    if not isinstance(flow, Layered) or flow.shear is None:
        return mean_flow_of(flow)
    speed = torch.as_tensor(flow.shear[layer], dtype=torch.float64)
    return torch.stack([speed, torch.zeros_like(speed)], -1)
