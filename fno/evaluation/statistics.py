"""Long-run statistics of a stream of frames: PDFs, the power of each shell's modes, and Q–R invariants."""

import math

import torch
from torch import Tensor

from fno.losses.shell_power import mode_shells
from torch_cfd import diagnostics, operators
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset

PDF_POINTS = 81
QR_BINS = 60
QR_RANGE = 6.0
QR_SCALES = (0.0, 1 / 16, 1 / 4)
"""Filter widths, as shares of the box."""
POWER_BINS = 96
BINS_PER_DECADE = 4
SMALLEST_POWER = 1e-150
"""For a flow at rest. Its square is still a float64."""
PDF_DEVIATIONS = 6
"""A PDF spans this many on each side of the mean."""
ONE_SIDED_DEVIATIONS = 10
"""Or this many above it, for a quantity that starts at zero."""
CONSTANT = 1e-6
"""A field whose deviation is below this share of its mean varies only by round-off."""


class Observer:
    """What is measured on a dataset's frames, which are (frame, channel, *space) in every method.

    Navier–Stokes, Burgers and Kuramoto–Sivashinsky flows are measured through their velocity, and any other data
    channel by channel.

    Args:
        data: The dataset.
        example: True frames, which set the ranges.
    """

    def __init__(self, data: Dataset, example: Tensor) -> None:
        self.grid = Grid(data.shape, data.length)
        self.physics = data.physics if data.physics is not None and data.physics.is_classic else None
        self.shells, self.shell_sizes = mode_shells(Grid(data.shape))
        self.qr_scales = QR_SCALES if self.physics and self.grid.ndim == 3 else ()
        self.total_power = self.power(example).sum(self.grid.axes).mean().clamp(min=SMALLEST_POWER)
        self.points = {name: _pdf_points(values) for name, values in self.pointwise(example).items()}
        self.strains = [self._gradient(example, scale).square().sum((-2, -1)).mean() for scale in self.qr_scales]

    def velocity(self, frames: Tensor) -> Tensor:
        """The velocity (frame, component, *space) of `frames`, or all their channels if they hold none."""
        if self.physics is None:
            return frames
        if "vorticity" in self.physics.fields:
            return operators.velocity(self.grid, frames[:, 0])
        return frames[:, : self.grid.ndim]

    def power(self, frames: Tensor) -> Tensor:
        """The energy (frame, *modes) in each mode of `frames`."""
        return self.grid.power(self.velocity(frames).double())[0].sum(1) / 2

    def pointwise(self, frames: Tensor) -> dict[str, Tensor]:
        """The quantities (frame, *space) of `frames` that get a PDF, by name."""
        if self.physics is None:
            return {f"channel {number}": values for number, values in enumerate(frames.unbind(1))}
        velocity = self.velocity(frames)
        gradient = self._gradient(frames)
        values = {"velocity": velocity[:, 0], "energy": velocity.square().sum(1) / 2}
        if self.grid.ndim > 1:
            values["vorticity"] = gradient[..., 1, 0] - gradient[..., 0, 1]
            values["dissipation"] = self.physics.viscosity / 2 * (gradient + gradient.mT).square().sum((-2, -1))
        if self.grid.ndim != 2:
            values["longitudinal gradient"] = gradient[..., 0, 0]
        if self.grid.ndim == 3:
            values["transverse gradient"] = gradient[..., 0, 1]
        return values

    def qr_counts(self, frames: Tensor) -> list[Tensor]:
        """For each filter width, a histogram of `frames` over (R, Q), in units of half the true flow's mean |∇u|²."""
        counts = []
        for scale, strain in zip(self.qr_scales, self.strains):
            q, r = diagnostics.qr_invariants(self.grid, self.velocity(frames), scale * min(self.grid.length))
            points = torch.stack([r / (strain / 2) ** 1.5, q / (strain / 2)], -1).view(-1, 2).nan_to_num()
            counts.append(torch.histogramdd(points, QR_BINS, range=[-QR_RANGE, QR_RANGE] * 2).hist)
        return counts

    def _gradient(self, frames: Tensor, scale: float = 0.0) -> Tensor:
        return operators.gradient(self.grid, self.velocity(frames), scale * min(self.grid.length))


class Tally:
    """Sums an `observer`'s measurements over any number of frames."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.frames = 0
        self._pdfs = {name: torch.zeros(PDF_POINTS, dtype=torch.float64) for name in observer.points}
        self._qr = torch.zeros((len(observer.qr_scales), QR_BINS, QR_BINS), dtype=torch.float64)
        self._powers = torch.zeros((len(observer.shell_sizes) + 2) * POWER_BINS, dtype=torch.long)

    def add(self, frames: Tensor) -> Tensor:
        """Count `frames` (frame, channel, *space) in, and return their spectra (frame, shell)."""
        observer = self.observer
        power = observer.power(frames)
        self.frames += len(frames)
        for name, values in observer.pointwise(frames).items():
            self._pdfs[name] += len(frames) * diagnostics.pdf(values.double(), observer.points[name], values.ndim)
        for total, counts in zip(self._qr, observer.qr_counts(frames)):
            total += counts
        level = (-BINS_PER_DECADE * (power / observer.total_power).log10()).clamp(0, POWER_BINS - 1).long()
        cells = observer.shells.index * POWER_BINS + level.flatten(1)
        self._powers += cells.flatten().bincount(minlength=len(self._powers))
        return observer.shells.sum(power)

    def densities(self) -> dict[str, Tensor]:
        """`pdf/NAME` at the observer's points, and `qr/WIDTH`."""
        cell = (2 * QR_RANGE / QR_BINS) ** 2 * math.prod(self.observer.grid.shape)
        totals = {f"pdf/{name}": total for name, total in self._pdfs.items()}
        totals |= {f"qr/{scale:g}": total / cell for scale, total in zip(self.observer.qr_scales, self._qr)}
        return {name: total / self.frames for name, total in totals.items()}

    def total_variation(self, other: "Tally") -> Tensor:
        """For each shell, the distance to `other`'s distribution of its modes' power: 0 if equal, 1 if disjoint."""
        return (self._power_shares() - other._power_shares()).abs().sum(1) / 2

    def _power_shares(self) -> Tensor:
        counts = self._powers.view(-1, POWER_BINS)[1:-1].double()
        return counts / counts.sum(1, keepdim=True)


def _pdf_points(values: Tensor) -> Tensor:
    mean = values.mean().item()
    deviation = values.std().item()
    if deviation <= CONSTANT * abs(mean):
        deviation = abs(mean) or 1.0
    if 0 <= values.min() < deviation:
        return torch.linspace(0, mean + ONE_SIDED_DEVIATIONS * deviation, PDF_POINTS, dtype=torch.float64)
    reach = PDF_DEVIATIONS * deviation
    return torch.linspace(mean - reach, mean + reach, PDF_POINTS, dtype=torch.float64)
