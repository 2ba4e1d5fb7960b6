"""Ways to lower the residual.

The frames are affine in the widened layer's bias, with one bias for each frame and mode. An update of
the frames' spectra is therefore an update of the bias, and the optimisers work on those spectra.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.bridge import Bridge
from finetune.residuals import defect_norm
from finetune.settings import Tuning
from torch_cfd.grid import rms

FAR = 0.05
"""A correction beyond this share of the flow is outside the linear regime."""
SHORTEST_STEP = 1 / 64
ADAM_RATE = 0.3


class Iterate(NamedTuple):
    frames: Tensor
    defects: Tensor
    residual: float
    correction: Tensor | None = None


@dataclass
class Search:
    """One refinement's options, and the residual after each of its updates."""

    options: Tuning
    residuals: list[float] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return self.options.budget - len(self.residuals)

    def evaluate(self, bridge: Bridge, frames: Tensor) -> Iterate:
        with torch.no_grad():
            defects = bridge.defects(frames)
        return Iterate(frames, defects, defect_norm(bridge.grid, defects, bridge.intervals, self.options.norm).item())

    def correction(self, bridge: Bridge, point: Iterate) -> Tensor:
        if point.correction is not None:
            return point.correction
        return bridge.correction(
            point.frames, point.defects, 0.1 * self.options.tolerance * sizes(point.frames).min().item()
        )

    def choose_steps(self, bridge: Bridge, frames: Tensor) -> None:
        bridge.choose_steps(frames, self.options.tolerance, self.options.dt)

    def improve(self, bridge: Bridge, point: Iterate) -> Iterate:
        """Update until the tolerance is met, the budget is spent, or nothing helps."""
        if not self.remaining:
            return point
        point = self._with_exact_mean(bridge, point)
        return (
            self._gauss_newton(bridge, point)
            if self.options.optimizer == "gauss-newton"
            else self._descend(bridge, point)
        )

    def _with_exact_mean(self, bridge: Bridge, point: Iterate) -> Iterate:
        """H⁻¹ cannot see the mean, so it comes from its own linear equation."""
        mean = (slice(None),) * 2 + (slice(1),) * bridge.grid.ndim
        change = bridge.linear_response(-point.defects[mean])
        if (rms(change) <= 0.01 * self.options.tolerance * sizes(point.frames)).all():
            return point
        frames = point.frames.clone()
        frames[mean] += change
        return self.evaluate(bridge, frames)

    def _gauss_newton(self, bridge: Bridge, point: Iterate) -> Iterate:
        while self.remaining:
            correction = self.correction(bridge, point)
            size, length = (rms(correction) / sizes(point.frames)).max().item(), 1.0
            if not size > self.options.tolerance / 2:
                return point._replace(correction=correction)
            while (
                not (trial := self.evaluate(bridge, point.frames.add(correction, alpha=length))).residual
                < point.residual
            ):
                if (length := length / 2) < SHORTEST_STEP:
                    return point._replace(correction=correction)
            point, steps = trial, (bridge.dt, bridge.tangent_dt)
            if size * length > FAR:  # the flow that the steps were chosen for has changed
                self.choose_steps(bridge, point.frames)
                point = point if bridge.dt == steps[0] else self.evaluate(bridge, point.frames)
            self.residuals.append(point.residual)
        return point

    def _descend(self, bridge: Bridge, start: Iterate) -> Iterate:
        """Adam or L-BFGS on the squared norm, with the linear propagator as the preconditioner."""
        adam, best, enough = (
            self.options.optimizer == "adam",
            start,
            0.05 * self.options.tolerance * sizes(start.frames).min(),
        )
        # Adam moves every unknown alike, so each mode's is measured in that mode's own defect.
        unit = start.defects.abs().square().mean((0, 1)).sqrt() if adam else rms(start.defects).norm()
        unknowns = torch.zeros_like(torch.view_as_real(start.frames), requires_grad=True)
        constrained, total = bridge.integrator.equation.constrained, self.remaining

        def closure() -> Tensor:
            nonlocal best
            if not self.remaining or rms(best.defects).sum() <= enough:
                raise StopIteration
            unknowns.grad = None
            frames = start.frames + bridge.linear_response(constrained(unit * torch.view_as_complex(unknowns)))
            defects = bridge.defects(frames)
            norm = defect_norm(bridge.grid, defects, bridge.intervals, self.options.norm)
            if not norm.isfinite():
                raise StopIteration
            (loss := (norm / start.residual).square()).backward(inputs=[unknowns])
            if norm < best.residual:
                best = Iterate(frames.detach(), defects.detach(), norm.item())
            self.residuals.append(best.residual)
            return loss.detach()

        try:
            if adam:
                optimizer = torch.optim.Adam([unknowns], eps=1e-30)
                for step in range(total):
                    optimizer.param_groups[0]["lr"] = ADAM_RATE * (1 - step / total)
                    optimizer.step(closure)
            else:
                torch.optim.LBFGS(
                    [unknowns],
                    max_iter=total,
                    max_eval=total,
                    tolerance_grad=0,
                    tolerance_change=0,
                    history_size=20,
                    line_search_fn="strong_wolfe",
                ).step(closure)
        except StopIteration:
            pass
        return best


def sizes(frames: Tensor) -> Tensor:
    """What errors are relative to: each frame's RMS, kept off zero."""
    size = rms(frames)
    return size.clamp(min=max(1e-12 * size.max().item(), 1e-150))
