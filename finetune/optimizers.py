"""Ways to lower the residual.

The frames are affine in the widened layer's bias, with one bias for each frame and mode. An update of
the frames' spectra is therefore an update of the bias, and the optimisers work on those spectra.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.bridge import Bridge
from finetune.linearisation import corrections
from finetune.norms import defect_norm
from finetune.settings import Tuning
from finetune.status import status
from torch_cfd.grid import rms

FAR = 0.05
"""A change beyond this share of the flow is outside the linear regime."""
LAST_DEFECTS = 30
"""Defects within this many tolerances are expected to need at most one more update."""
SAME_FLOW = 1e-3
"""An update below this share of the flow leaves the time error as it was."""
NEGLIGIBLE = 1e-3
"""A correction that should be below this share of the tolerance is not swept for."""
ESTIMATE_TAIL = 0.03
"""A sweep that only gives an estimate may run on a grid that lacks this share of it."""
HALVINGS = 2
"""Of a Gauss–Newton step that does not lower the residual, before the windows shrink instead."""
COSTLY_MODE_STEPS = 2**21
"""From here on, an update of the whole horizon takes a tenth of a second on two cores."""
ADAM_RATE = 0.3
LBFGS_MEMORY = 20


class TimeError(NamedTuple):
    """What the error of Φ's own steps adds to a correction, `carried`, and the RMS (time,) that each interval adds."""

    carried: Tensor
    added: Tensor


class Iterate(NamedTuple):
    """Frames (time, field, *modes), their defects, the norm of their residual, and what else is known of them."""

    frames: Tensor
    defects: Tensor
    residual: float
    correction: Tensor | None = None
    time_error: TimeError | None = None


@dataclass
class Search:
    """One refinement's options, and the residual after each of its updates.

    Args:
        options: The norm, the optimiser, the tolerance and the budget.
        fixed_steps: Whether the bridge's steps are set from outside.
    """

    options: Tuning
    fixed_steps: bool = False
    residuals: list[float] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        """The updates left."""
        return self.options.budget - len(self.residuals)

    @torch.no_grad()
    def evaluate(self, bridge: Bridge, frames: Tensor) -> Iterate:
        """The iterate at `frames` (time, field, *modes)."""
        defects = bridge.defects(frames)
        return Iterate(frames, defects, defect_norm(bridge.grid, defects, bridge.intervals, self.options.norm).item())

    def linearised(self, bridge: Bridge, point: Iterate, with_time_error: bool) -> Iterate:
        """`point` with its Gauss–Newton step, which is its error to second order.

        The same sweep may find its time error, which the last iterate needs.
        """
        wanted = {} if point.correction is not None else {"correction": point.defects}
        if with_time_error and point.time_error is None and not self.fixed_steps:
            status("measuring the time steps' error")
            wanted["time_error"] = bridge.step_errors(point.frames, point.defects)
        if not wanted:
            return point
        defects = torch.stack(list(wanted.values()))
        swept = corrections(bridge, point.frames, defects, self._sweep_tail(point), halfway="correction" in wanted)
        found = dict(zip(wanted, swept))
        if "time_error" in found:
            point = point._replace(time_error=TimeError(found["time_error"], rms(wanted["time_error"])))
        return point._replace(correction=found.get("correction", point.correction))

    def choose_steps(self, bridge: Bridge, frames: Tensor) -> None:
        """Fit the bridge's steps to `frames`."""
        if not self.fixed_steps:
            bridge.choose_steps(frames, self.options.tolerance, self.options.dt)

    def improve(self, bridge: Bridge, point: Iterate) -> Iterate:
        """Update until the tolerance is met, the budget is spent, or nothing helps."""
        if not self.remaining:
            return point
        if self.options.optimizer == "gauss-newton":
            return self._gauss_newton(bridge, point)
        return self._descend(bridge, self._with_exact_mean(bridge, point))

    def frame_by_frame(self, bridge: Bridge, chosen_for_flow: bool) -> Iterate:
        """Refine in windows of one frame, each from the one before.

        The residual of such a window is linear in its bias, so one Gauss–Newton step makes it vanish, however far
        the prediction was and however chaotic the flow.

        Args:
            bridge: The solver.
            chosen_for_flow: Whether its steps were chosen near the real flow, and not for a poor prediction.
        """
        status("refining frame by frame")
        frames = bridge.march()
        if not chosen_for_flow:
            used = bridge.dt
            self.choose_steps(bridge, frames)
            if bridge.dt < used:
                frames = bridge.march()
            else:
                bridge.dt = used
        nothing = torch.zeros_like(frames)
        return Iterate(frames, nothing, 0.0, nothing)

    def _gauss_newton(self, bridge: Bridge, point: Iterate) -> Iterate:
        """Treat the whole horizon as one window for as long as its linearisation holds."""
        near = is_near(point)
        if near and self._windows_are_cheaper(bridge, point):
            point = self.frame_by_frame(bridge, chosen_for_flow=True)
            self._record(point.residual)
        while self.remaining:
            trial = None
            if near:
                is_last = largest_share(point.defects, point.frames) <= LAST_DEFECTS * self.options.tolerance
                point = self.linearised(bridge, point, with_time_error=is_last)
                assert point.correction is not None
                size = largest_share(point.correction, point.frames)
                if size <= self.options.tolerance / 2:
                    return point
                near = size <= FAR
                trial = self._line_search(bridge, point, point.correction) if near else None
                if trial is not None:
                    trial = self._informed_by(point, size, trial)
            point = self.frame_by_frame(bridge, near) if trial is None else trial
            near = True
            self._record(point.residual)
        return point

    def _sweep_tail(self, point: Iterate) -> float:
        """What a sweep at `point` may lack: enough for an estimate, or too little to cost an update."""
        if point.correction is not None or not self.remaining:
            return ESTIMATE_TAIL
        piled_up = len(point.frames) * largest_share(point.defects, point.frames)
        return ESTIMATE_TAIL if piled_up * ESTIMATE_TAIL < self.options.tolerance else self.options.tolerance / piled_up

    def _informed_by(self, point: Iterate, step_size: float, trial: Iterate) -> Iterate:
        """`trial`, which lies a step from `point`, with what need not be measured again."""
        shrinking = (rms(trial.defects).sum() / rms(point.defects).sum()).item()
        is_negligible = step_size * shrinking < NEGLIGIBLE * self.options.tolerance
        time_error = point.time_error if step_size < SAME_FLOW else None
        return trial._replace(correction=-trial.defects if is_negligible else None, time_error=time_error)

    def _windows_are_cheaper(self, bridge: Bridge, point: Iterate) -> bool:
        """Whether a costly horizon would need several updates, each of which costs twice its one-frame windows."""
        needs_several = largest_share(point.defects, point.frames) ** 2 > self.options.tolerance
        steps = sum(bridge.intervals) / bridge.dt
        return needs_several and self.options.iterations is None and steps * bridge.initial.numel() > COSTLY_MODE_STEPS

    def _line_search(self, bridge: Bridge, point: Iterate, correction: Tensor) -> Iterate | None:
        for halvings in range(HALVINGS + 1):
            trial = self.evaluate(bridge, point.frames.add(correction, alpha=0.5**halvings))
            if trial.residual < point.residual:
                return trial
        return None

    def _with_exact_mean(self, bridge: Bridge, point: Iterate) -> Iterate:
        """H⁻¹ cannot see the mean, so it comes from its own linear equation."""
        is_mean = (bridge.grid.wavenumber_squared() == 0).to(point.defects.device)
        change = bridge.linear_response(torch.where(is_mean, -point.defects, 0.0))
        if largest_share(change, point.frames) <= 0.01 * self.options.tolerance:
            return point
        return self.evaluate(bridge, point.frames + change)

    def _descend(self, bridge: Bridge, start: Iterate) -> Iterate:
        """Adam or L-BFGS on the squared norm, with the linear propagator as the preconditioner."""
        is_adam = self.options.optimizer == "adam"
        enough = 0.05 * self.options.tolerance * sizes(start.frames).min()
        # Adam moves every unknown alike, so each mode's is measured in that mode's own defect.
        unit = start.defects.abs().square().mean((0, 1)).sqrt() if is_adam else rms(start.defects).norm()
        unknowns = torch.zeros_like(torch.view_as_real(start.frames), requires_grad=True)
        best = start

        def closure() -> Tensor:
            nonlocal best
            if not self.remaining or rms(best.defects).sum() <= enough:
                raise StopIteration
            increments = bridge.integrator.equation.constrained(unit * torch.view_as_complex(unknowns))
            frames = start.frames + bridge.linear_response(increments)
            defects = bridge.defects(frames)
            norm = defect_norm(bridge.grid, defects, bridge.intervals, self.options.norm)
            if not norm.isfinite():
                raise StopIteration
            loss = (norm / start.residual).square()
            unknowns.grad = None
            loss.backward(inputs=[unknowns])
            if norm < best.residual:
                best = Iterate(frames.detach(), defects.detach(), norm.item())
            self._record(best.residual)
            return loss.detach()

        total = self.remaining
        try:
            if is_adam:
                adam = torch.optim.Adam([unknowns], eps=1e-30)
                for step in range(total):
                    adam.param_groups[0]["lr"] = ADAM_RATE * (1 - step / total)
                    adam.step(closure)
            else:
                torch.optim.LBFGS(
                    [unknowns],
                    max_iter=total,
                    max_eval=total,
                    tolerance_grad=0,
                    tolerance_change=0,
                    history_size=LBFGS_MEMORY,
                    line_search_fn="strong_wolfe",
                ).step(closure)
        except StopIteration:
            pass
        return best

    def _record(self, residual: float) -> None:
        self.residuals.append(residual)
        status(f"update {len(self.residuals)}, residual {residual:.1e}")


def is_near(point: Iterate) -> bool:
    """Whether every defect is small enough for a linearisation."""
    return largest_share(point.defects, point.frames) <= FAR


def largest_share(changes: Tensor, frames: Tensor) -> float:
    """The largest RMS of any of `changes` (time, field, *modes), relative to its frame. It is NaN if any is."""
    return (rms(changes) / sizes(frames)).max().item()


def sizes(frames: Tensor) -> Tensor:
    """What errors are relative to: the RMS (time,) of spectra (time, field, *modes), kept off zero."""
    size = rms(frames)
    return size.clamp(min=max(1e-12 * size.max().item(), torch.finfo(size.dtype).tiny ** 0.5))
