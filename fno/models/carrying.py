"""An ST-FNO that carries the last frame along a learnt displacement."""

import copy
import itertools
import math
import warnings
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fno.models.damping import Damping
from fno.models.motion import Motion
from fno.models.output import SpectralOutput, spline_through
from fno.models.points import at_points, containing
from fno.models.quick import to_physical, to_spectral
from fno.models.scaling import CALIBRATION_BATCHES, Pairs, root_or_one
from fno.models.stfno import STFNO, Encoded
from fno.models.warping import Arrival, Warp
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid, smooth_size

DISPLACEMENT_UNIT = 2.0
"""Times the displacement that would explain a step's change. That estimate misses all motion along the contours."""
ADDED_UNIT = 0.2
"""Of a step's change, most of which the displacement should explain."""
KEPT_MEAN = 0.05
"""A channel's mean counts as conserved if it changes by less than this share of what the rest does."""
UNLABELLED_CHANGE = 0.1
"""Stands for a step's change, relative to the field, where a window has no two frames that far apart."""


class CarryingSTFNO(STFNO):
    """Steps through the horizon. With E the equation's own damping over half a step, each step is

        f ← E [(Ef + a)(x − d) + b],

    where the displacement d and the terms a and b come from gated Fourier layers on the latent grid. They are smooth,
    while f keeps every scale of the input. A spline joins the steps, and one linear spectral layer is added to that.

    Args:
        config: The sizes, and the data that the model is made for.
        encoding: The positional encoding (channel, *space), such as the forcing.
    """

    displacement_size: Tensor
    added_size: Tensor
    keeps_mean: Tensor

    def _add_layers(self) -> None:
        config = self.config
        self.viscosity: Tensor | None = None
        self.motion = Motion(config, config.encoding_channels + int(config.viscosities is not None))
        self.damping = Damping(config.channels, Grid(config.shape, config.length))
        self.output = SpectralOutput.silent(config.channels, self.latent_grid)
        per_channel = (config.channels, *[1] * config.ndim)
        self.register_buffer("displacement_size", torch.ones(()))
        self.register_buffer("added_size", torch.ones(per_channel))
        self.register_buffer("keeps_mean", torch.zeros(per_channel))

    def forecast(self, history: Tensor, grid: Grid, out_steps: int) -> Tensor:
        """See `Forecaster.forecast`."""
        encoded = self.encode(history, grid)
        return self._sampled(self.decode(encoded, self._sampled_from(grid), out_steps), grid)

    def encode(self, history: Tensor, grid: Grid) -> Encoded:
        """Carry the last frame through the horizon.

        Args:
            history: (batch, time, channel, *space).
            grid: The history's.
        """
        last = history[:, -1:]
        scale = root_or_one(last.square().mean(tuple(range(1, last.ndim)), keepdim=True))
        frames = self._carried(last, grid, math.ceil(self.config.out_steps / self.config.stride))
        return Encoded(self.latent_grid.retain(frames[:, :1]) / scale, frames, scale)

    def decode(self, encoded: Encoded, grid: Grid, out_steps: int) -> Tensor:
        """See `STFNO.decode`."""
        config = self.config
        steps = encoded.frames.shape[1] - 1
        skipped, remainder = divmod(config.out_steps * config.substeps, out_steps * config.stride)
        if remainder:
            places = np.arange(1, out_steps + 1) / out_steps * config.out_steps / (steps * config.carry_step)
            frames = spline_through(grid.retain(encoded.frames), places.tolist())
        else:
            frames = grid.retain(encoded.frames[:, skipped : skipped * out_steps + 1 : skipped])
        return super().decode(encoded._replace(frames=frames), grid, out_steps)

    def leading_frames(self, history: Tensor, frames: int) -> Tensor:
        """The start of a forecast without the last layer, for training: those frames that end a step.

        Args:
            history: (batch, time, channel, *space).
            frames: How far to go, in frames.

        Returns:
            (batch, frames // config.stride, channel, *space).
        """
        grid = self.grid_of(history)
        substeps = self.config.substeps
        spectra = self._carried(history[:, -1:], grid, frames // self.config.stride)
        return self._sampled(spectra[:, substeps::substeps], grid)

    def given(self, viscosity: Tensor | float | None) -> Self:
        """See `Forecaster.given`."""
        if viscosity is None or self.config.viscosities is None:
            return self
        values = torch.as_tensor(viscosity).reshape(-1)
        if not torch.compiler.is_exporting() and not (values.isfinite() & (values > 0)).all():
            raise InputError(f"the viscosity must be positive and finite; got {values.tolist()}")
        twin = copy.copy(self)
        twin.viscosity = values
        return twin

    def calibrate(self, windows: Pairs) -> None:
        """Measure the network's outputs in units of the change that the damping leaves unexplained.

        Args:
            windows: Batches of the training data. Any viscosities that were `given` are those of the first windows.
        """
        super().calibrate(windows)
        config = self.config
        grid = Grid(config.shape, config.length)
        batches = (torch.cat(pair, 1) for pair in itertools.islice(windows, CALIBRATION_BATCHES))
        ends = torch.cat([frames[:, -1 - config.stride :: config.stride] for frames in batches])
        spectra = grid.to_spectral(self.units(ends.double()))
        before = spectra[:, 0]
        change = UNLABELLED_CHANGE * before
        if spectra.shape[1] > 1:
            rates = self.damping(grid, self._viscosities(ends)).double()
            change = spectra[:, 1] - before * torch.exp(-config.stride * config.spacing * rates)
        self.motion.calibrate(before)

        squares = grid.mean_square(change).mean(0)
        slopes = grid.mean_square(before, grid.wavenumber_squared()).mean(0)
        distance = (squares.sqrt() / root_or_one(slopes))[slopes > 0].nanmedian().nan_to_num()
        self.displacement_size.copy_(DISPLACEMENT_UNIT * distance / config.substeps)
        self.added_size.copy_(ADDED_UNIT * squares.sqrt().view_as(self.added_size) / config.substeps)
        if spectra.shape[1] > 1:
            drift = (spectra[:, 1] - before).flatten(2)[:, :, 0].real.square().mean(0)
            self.keeps_mean.copy_((drift <= KEPT_MEAN**2 * squares).view_as(self.keeps_mean))

    def _carried(self, last: Tensor, grid: Grid, strides: int) -> Tensor:
        """The spectra (batch, 1 + step, channel, *modes) of `last` (batch, 1, channel, *space) and of each step."""
        config = self.config
        fine = self._carrying_grid(grid)
        viscosity = self._viscosities(last)
        conditions = self._conditions(last, viscosity)
        prepared = self.motion.prepared()
        warp = Warp(fine, last)
        half_step = torch.exp(-config.carry_step * config.spacing / 2 * self.damping(fine, viscosity)).to(last)
        arrival = Arrival(self.latent_grid, config.retrace, last)
        to_boxes = (self.displacement_size / torch.tensor(fine.length).view_as(warp.sizes).to(last)).to(last)
        is_kept = (fine.wavenumber_squared() == 0).to(last.device) & (self.keeps_mean > 0)

        states = [fine.retain(grid.to_spectral(self.units(last[:, 0])))]
        for _ in range(strides * config.substeps):
            state = states[-1]
            damped = state * half_step
            output = self.motion(damped, conditions, prepared)
            cells = to_physical(fine, arrival(output[:, : config.ndim] * to_boxes) * warp.sizes)
            added = output[:, config.ndim :].unflatten(1, (2, -1)) * self.added_size.to(last)
            before, after = fine.retain(added).unbind(1)
            moved = (to_spectral(fine, warp(damped + before, cells)) + after) * half_step
            states.append(torch.where(is_kept, state, self.constrained(fine, moved[:, None])[:, 0]))
        spectra = torch.stack(states, 1)
        if not self.units.active:
            return spectra
        return fine.retain(grid.to_spectral(last)) + (spectra - spectra[:, :1]) * self.units.deviation.to(last)

    def _carrying_grid(self, grid: Grid) -> Grid:
        config = self.config
        least = [smooth_size(math.ceil(config.oversampling * points)) for points in config.shape]
        return grid.resized([max(pair) for pair in zip(grid.shape, least)])

    def _sampled_from(self, grid: Grid) -> Grid:
        """The grid whose modes show in frames on `grid`."""
        return self._carrying_grid(grid) if self.config.points else grid

    def _sampled(self, spectra: Tensor, grid: Grid) -> Tensor:
        """Frames on `grid`, sampled as the training data were."""
        return at_points(to_physical(containing(grid, self._sampled_from(grid).shape), spectra), grid)

    def _viscosities(self, last: Tensor) -> Tensor | None:
        """(batch or 1,), if the model takes them."""
        if self.config.viscosities is None:
            return None
        viscosity = self.viscosity
        if viscosity is None:
            middle = self._middle_viscosity()
            warnings.warn(f"the model runs at the viscosity {middle:.3g}; pass the flow's to model.given", stacklevel=2)
            viscosity = torch.tensor([middle])
        if not torch.compiler.is_exporting() and len(viscosity) not in (1, len(last)):
            raise InputError(f"the model was given {len(viscosity)} viscosities, for a batch of {len(last)}")
        return viscosity.to(self.added_size)

    def _middle_viscosity(self) -> float:
        return math.sqrt(math.prod(self.config.viscosities or ()))

    def _conditions(self, last: Tensor, viscosity: Tensor | None) -> Tensor:
        """The encoding and the viscosity's logarithm, (*latent space, batch, channel)."""
        shape = (*self.latent_grid.shape, last.shape[0], -1)
        parts = [self.encoding.movedim(0, -1).unsqueeze(-2)]
        if viscosity is not None:
            parts.append((viscosity / self._middle_viscosity()).log().unsqueeze(-1))
        return torch.cat([part.expand(shape) for part in parts], -1)
