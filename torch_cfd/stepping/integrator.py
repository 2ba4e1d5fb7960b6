"""Fixed steps of one equation, on the fastest path that serves the tensors at hand."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_cfd.backends import cpu, cuda
from torch_cfd.derivatives import is_transformed, records_graph
from torch_cfd.devices import on_host
from torch_cfd.equations.base import Equation
from torch_cfd.equations.fused import Fused
from torch_cfd.equations.linear import applied
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.forcings.base import flat_batch
from torch_cfd.grid import Grid
from torch_cfd.parameters import Samples, per_sample, rows
from torch_cfd.stepping.checkpoints import STEPS_PER_CHECKPOINT, GraphSize, recomputed
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.linear_part import decay_rates, exponential
from torch_cfd.stepping.paths import Paths, Steps
from torch_cfd.stepping.sources import Sources, Varying
from torch_cfd.stepping.steppers import stepper_named
from torch_cfd.stepping.tableau import RowSteps, Tableau
from torch_cfd.stepping.tables import Tables

__all__ = ["Integrator", "Samples", "quadratic_tendency", "rows"]

MODE_STEPS_PER_CALL = 30_000_000
"""About a second of compiled code, which cannot be interrupted."""
PATTERNED_MODE_STEPS = 2**21
"""Bounds the memory of the patterns that a block draws."""
LARGE_TABLE_MODES = 2**21
"""From here on, a second copy of the weights takes over 50 MB."""

_FORWARD_MODE = threading.Lock()
"""torch has one level of forward-mode differentiation for the whole process."""


class Integrator:
    """Steps spectra (sample, field, *modes). It reads the equation's parameters once; build another if they change.

    Args:
        equation: What to solve.
        example: A state (*batch, field, *modes) with the type, device and batch to serve.
        stepper: A name from `STEPPERS`.
        compiled: False keeps to plain torch operations.

    Attributes:
        linear: L in double precision, (sample or 1, entry, *modes), with the entries of a `LinearTerm`.
        coupled: Whether those entries are a matrix.
        term: The polynomial part of N.
        sources: The forcing and the rest of N.
        autonomous: Whether nothing depends on time.
        has_closure: Whether a forcing or a `nonlinear` method computes on the state.
    """

    @on_host
    def __init__(self, equation: Equation, example: Tensor, stepper: str = "etdrk4", compiled: bool = True) -> None:
        self.equation = equation
        self.stepper = stepper_named(stepper)
        self.stepper_name = stepper
        self.compiled = compiled
        self.sources = Sources(equation, example)
        symbols, self.coupled = equation.linear_term()
        self.linear = per_sample(symbols, equation.grid.ndim + 1, self.sources.batch_shape, "a parameter")
        self.term = equation.polynomial_term()
        self.autonomous = not any(part.depends_on_time for part in equation.forcings)
        self.has_closure = bool(self.sources.closures or self.sources.feedback)
        self._example = example
        self._graph_size = GraphSize()
        self._paths = Paths(self.term, self.sources, example, compiled)
        self._tables = Tables(equation, self.stepper, self.linear, self.coupled, example)
        self._relatives: dict[tuple[Grid, torch.dtype], Integrator] = {}
        fused = Fused.of(equation, example) if compiled else None
        self._fused = None if fused is None else (fused, Integrator(fused, fused.extended(example), stepper))

    def advance(
        self, state: Tensor, time: float, dt: float, steps: int, every: int | None = None, samples: Samples = None
    ) -> Tensor:
        """Take equal steps.

        Args:
            state: (row, field, *modes).
            time: The time of `state`.
            dt: The step.
            steps: How many to take.
            every: The steps between the states that are returned. By default only the last is.
            samples: Which of the batch's samples the rows are.

        Returns:
            (row, steps // every, field, *modes).
        """
        if self._fused is not None:
            fused, integrator = self._fused
            return integrator.advance(fused.extended(state), time, dt, steps, every, samples)[:, :, :-1]
        return self._advance(self.term, state, time, dt, steps, every or steps, samples)

    def mixes_steps(self, state: Tensor) -> bool:
        """Whether `advance_rows` takes rows like those of `state` with different steps together, as a GPU needs."""
        if self._fused is not None:
            return self._fused[1].mixes_steps(state)
        return self._paths.graphs_serve(state) and self._is_plain_run(state)

    def advance_rows(self, state: Tensor, steps: RowSteps, samples: Sequence[int]) -> Tensor:
        """`advance` with `steps` for each row of `state`, which may differ if `mixes_steps`, for these `samples`.

        Returns:
            (row, frame, field, *modes), where a row with fewer frames repeats its last.
        """
        time, dt, every, frames = steps
        if not self.mixes_steps(state):
            return self.advance(state, time, float(dt[0]), int(every[0] * frames[0]), int(every[0]), samples)
        if self._fused is not None:
            fused, integrator = self._fused
            return integrator.advance_rows(fused.extended(state), steps, samples)[:, :, :-1]
        tables = [self._tables.get(step, [sample]) for step, sample in zip(dt.tolist(), samples)]
        weights = torch.cat([table.weights for table in tables], 1)
        graphs = self._paths.graphs(self.term, tables[0])
        return graphs.march_rows(weights, state, self.sources.steady_drive(samples), every, frames)

    def steps_in_place(self, state: Tensor) -> bool:
        """Whether `in_place` serves states like this one."""
        has_backend = self._paths.graphs_serve(state) or self._paths.kernel_serves(state)
        return self._fused is None and has_backend and self._is_plain_run(state)

    def in_place(self, like: Tensor, dt: float, steps: int) -> Callable[[Tensor], None]:
        """`steps` of `dt` for the whole batch, which a CUDA graph can capture, and which cost a CPU little to call.

        The function changes a contiguous state `like` this one, (sample, field, *modes).
        """
        tableau = self._tables.get(dt, None)
        if not like.is_cuda:
            run = cpu.Run(self.term, tableau, steps, steps, like.itemsize // 2)
            return run.in_place(like, self.sources.steady_drive(None))
        table, _, rates = self.sources.tensors
        forcing = None if table is None else table.contiguous()
        weights = tableau.weights.contiguous()
        scheme = self._paths.graphs(self.term, tableau).scheme

        def take_steps(state: Tensor) -> None:
            for _ in range(steps):
                scheme.step(state, weights, forcing, rates)

        return take_steps

    def begin_run(self) -> None:
        """Forget what earlier runs have shown, so that this one goes as it would on a new integrator."""
        self._graph_size = GraphSize()
        self.sources.coarsest_eps = 0.0
        for other in self._others:
            other.begin_run()

    def release_tables(self) -> None:
        """Free what should not stay in memory until another run."""
        self._tables.release()
        for other in self._others:
            other.release_tables()

    @torch.no_grad()
    def advance_tangent(
        self, state: Tensor, direction: Tensor, time: float, dt: float, steps: int, samples: Samples = None
    ) -> tuple[Tensor, Tensor]:
        """The last state of `advance`, and its derivative along `direction`, both shaped like `state`.

        Neither has a graph. Unlike `forward_ad.dual_level`, this is safe from several threads at once.
        """
        if self._fused is not None:
            fused, integrator = self._fused
            pair = (fused.extended(state), fused.extended(direction, is_direction=True))
            end, tangent = integrator.advance_tangent(*pair, time, dt, steps, samples)
            return end[:, :-1], tangent[:, :-1]
        is_fused = self._paths.graphs_serve(state) and cuda.fuses(self.term.tangent, state.device)
        if not self.has_closure and (is_fused or self._paths.kernel_serves(state)):
            both = self._advance(self.term.tangent, torch.cat([state, direction], 1), time, dt, steps, steps, samples)
            end, tangent = both[:, 0].chunk(2, 1)
            return end, tangent
        with _FORWARD_MODE, forward_ad.dual_level():
            dual = forward_ad.make_dual(state.clone(), direction.clone())
            end, tangent = forward_ad.unpack_dual(self.advance(dual, time, dt, steps, samples=samples)[:, 0])
        return end, tangent

    def tangent_steps(
        self, like: Tensor, dt: float, steps: int, samples: Samples = None
    ) -> Callable[[Tensor, Tensor, float], Tensor]:
        """The derivative from `advance_tangent`, for a loop, as a function of the state, the direction and the time.

        States are shaped `like` this one. Each call may overwrite the last one's result.
        """
        is_steady = self.autonomous and not self.has_closure and self._fused is None
        is_brief = 2 * steps * like.numel() <= MODE_STEPS_PER_CALL
        if not (is_steady and is_brief and self._paths.kernel_serves(like)) or is_transformed():
            return lambda state, direction, time: self.advance_tangent(state, direction, time, dt, steps, samples)[1]
        pair = torch.cat([like.detach()] * 2, 1).contiguous()
        run = cpu.Run(self.term.tangent, self._tables.get(dt, samples), steps, steps, like.itemsize // 2)
        advance = run.in_place(pair, self.sources.steady_drive(samples))
        result = pair[:, like.shape[1] :]

        def tangent(state: Tensor, direction: Tensor, time: float) -> Tensor:
            torch.cat([state.detach(), direction.detach()], 1, out=pair)
            advance(pair)
            return result

        return tangent

    def nonlinear(self, state: Tensor, time: float = 0.0, samples: Samples = None) -> Tensor:
        """All of ∂t `state` but L u, which is N and the forcing. The arguments are those of `advance`."""
        varying = self.sources.varying(samples)
        drive = self.sources.drive(varying.timed, np.array([[time]], dtype=float), samples)
        total = self._paths.polynomial(state, samples)(state)
        forcing = drive.whole_table()
        if forcing is not None:
            is_plain = not (records_graph(total, forcing) or is_transformed()) and len(forcing) <= len(total)
            total = total.add_(forcing[:, 0, 0]) if is_plain else total + forcing[:, 0, 0]
        return self._with_closures(total, state, time, varying, drive)

    def linear_step(self, state: Tensor, dt: float, samples: Samples = None) -> Tensor:
        """exp(L dt) `state`. The arguments are those of `advance`, but `state` may have fewer modes than the grid."""
        z = rows(self.linear, samples) * dt
        if z.shape[2:] != state.shape[2:]:
            z = self.equation.grid.holding(state).retain(z)
        factor = exponential(z, self.coupled)
        factor = factor.to(state if factor.is_complex() else state.real)
        return applied(factor, self.coupled, state, self.equation.grid.ndim)

    @cached_property
    def decay_rates(self) -> Tensor:
        """How fast L damps each mode, (sample or 1, field or 1, *modes): if coupled, in its slowest direction."""
        return decay_rates(self.linear, self.coupled)

    def relative(self, grid: Grid | None = None, dtype: torch.dtype | None = None) -> "Integrator":
        """The same integrator on another `grid`, or for states of another `dtype`. It is kept with this one."""
        own = self.equation.grid
        grid = grid or own
        dtype = dtype or self._example.dtype
        if (grid, dtype) == (own, self._example.dtype):
            return self
        if (grid, dtype) not in self._relatives:
            equation = self.equation if grid == own else self.equation.on(grid)
            example = grid.retain(self._example).to(dtype)
            self._relatives[grid, dtype] = Integrator(equation, example, self.stepper_name, self.compiled)
        return self._relatives[grid, dtype]

    @property
    def _others(self) -> list["Integrator"]:
        """Those that this one keeps."""
        return [*self._relatives.values(), *(self._fused or ())[1:]]

    def _advance(
        self, term: PolynomialTerm, state: Tensor, time: float, dt: float, steps: int, every: int, samples: Samples
    ) -> Tensor:
        tableau = self._table(state, dt, samples)
        longest, whole_frames = self._longest_block(term, tableau, state)
        whole_frames = whole_frames and every <= longest
        frames = []
        done = 0
        while done < steps:
            count = min(steps - done, longest // every * every) if whole_frames else min(longest, every - done % every)
            block = Steps(term, tableau, time, dt, done, count, every if whole_frames else count, samples)
            states = self._run(block, state)
            done += count
            if done < steps:
                state = states[:, -1]
            if done % every == 0:
                frames.append(states)
        return frames[0] if len(frames) == 1 else torch.cat(frames, 1)

    def _is_plain_run(self, state: Tensor) -> bool:
        """Whether steps from `state` call no Python function, and carry no derivative."""
        is_steady = self.autonomous and not self.sources.closures
        has_graph = records_graph(state, self.linear, *self.sources.tensors)
        return is_steady and not (has_graph or self.term.tracked or is_transformed())

    def _table(self, state: Tensor, dt: float, samples: Samples) -> Tableau:
        """A large one that only the CPU's kernel will read is kept in that kernel's form alone."""
        if self.linear.numel() < LARGE_TABLE_MODES or not (state.is_cpu and self.steps_in_place(state)):
            return self._tables.get(dt, samples)
        itemsize = state.itemsize // 2
        return self._tables.get(dt, samples, lambda table: cpu.Run(self.term, table, 1, 1, itemsize).packed_table())

    def _longest_block(self, term: PolynomialTerm, tableau: Tableau, state: Tensor) -> tuple[int, bool]:
        """The most steps in a block, and whether it may hold several frames, which a backward pass rules out."""
        sources = self.sources
        if sources.closures or term.tracked or records_graph(state, tableau.weights, *sources.tensors):
            return STEPS_PER_CHECKPOINT, False
        uninterrupted = max(1, MODE_STEPS_PER_CALL // state.numel())
        if self.autonomous:
            return uninterrupted, True
        if sources.patterns is not None:
            return min(uninterrupted, max(STEPS_PER_CHECKPOINT, PATTERNED_MODE_STEPS // state.numel())), True
        return min(uninterrupted, STEPS_PER_CHECKPOINT), False

    def _run(self, block: Steps, state: Tensor) -> Tensor:
        """One block. A long graph recomputes it in the backward pass, wherever that gives the same values."""
        if self.autonomous and not self.sources.closures:
            frames = self._paths.in_backend(block, state, self.sources.steady_drive(block.samples))
            if frames is not None:  # the backends recompute by themselves
                return frames
        times = (
            block.time + np.add.outer(np.arange(block.done, block.done + block.steps), self.stepper.nodes) * block.dt
        )
        march = partial(self._march, block, times, self._paths.polynomial(state, block.samples))
        varying = self.sources.varying(block.samples)
        passes = self.sources.replayable(varying, times) if self._graph_size.outgrown(state, block.steps) else None
        if passes is None:
            return march(varying, state)
        return recomputed(partial(march, passes[0]), partial(march, passes[1]), state)

    def _march(
        self, block: Steps, times: np.ndarray, polynomial: Callable[[Tensor], Tensor], varying: Varying, state: Tensor
    ) -> Tensor:
        drive = self.sources.drive(varying.timed, times, block.samples)
        if varying.closures:
            frames = self._paths.staged(block, state, drive, varying)
        else:
            frames = self._paths.in_backend(block, state, drive)
        if frames is not None:
            return frames
        stage_times = times.tolist()

        def nonlinear(stage_input: Tensor, step: int, stage: int) -> Tensor:
            term = polynomial(stage_input)
            return self._with_closures(term, stage_input, stage_times[step][stage], varying, drive)

        return block.tableau.march(nonlinear, state, drive.whole_table(), block.steps, block.every)

    def _with_closures(self, term: Tensor, state: Tensor, time: float, varying: Varying, drive: Drive) -> Tensor:
        """`term` plus all the sources that depend on the `state`."""
        if drive.feedback is not None:
            term = term + drive.feedback.source(state.flatten(1)).view_as(state)
        return term + self.sources.total(varying.closures, time, state) if varying.closures else term


def quadratic_tendency(equation: Equation, state: Tensor) -> Tensor:
    """N(`state`) of `equation`, whatever its degree and without a closure, for states (..., field, *modes)."""
    equation = equation.unclosed().with_forcing(None)
    return Integrator(equation, state).nonlinear(flat_batch(equation, state)).view(state.shape)
