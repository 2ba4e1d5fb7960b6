"""Bring a file's frames into this project's conventions, and into the equation's variables."""

import numpy as np
import torch
from torch import Tensor

from data_gen.formats.divergence import is_solenoidal, require_solenoidal
from data_gen.formats.physics import Description, Setting
from torch_cfd import operators
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.runs import flows
from torch_cfd.storage.arrays.trajectories import has_holes, shifted

MEAN_FLOW_ABOVE = 1e-4
"""A mean velocity below this share of the RMS velocity is rounding."""
DRIFT_ABOVE = 1e-3
"""A change of the mean velocity above this share of the RMS velocity would be missed."""


class Conversion:
    """Turns blocks of a file's frames into a dataset's.

    Args:
        description: The import's equation and times. What the first frames show is added to its settings.

    Attributes:
        shape: The dataset's grid.
        physics: The equation, or None for plain arrays.
        dtype: The dataset's precision.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        self.found = description.found
        self.options = description.options
        if self.options.swap_axes and len(self.found.shape) != 2:
            raise InputError("--swap-axes needs a 2-D file")
        self.shape = self.found.shape[::-1] if self.options.swap_axes else self.found.shape
        ends = np.stack([self.found.frame(0, 0), self.found.frame(-1, -1)])[None]
        self.dtype = ends.dtype
        self.physics = description.physics
        self._cells = self._shifts(ends)
        if self.physics is None:
            return
        self._require_fitting_equation()
        self.grid = Grid(self.shape, self.physics.length)
        if self._holds_velocity:
            self._examine_velocity(self._aligned(ends)[:, :, : self.grid.ndim].double())
        elif self.grid.ndim == 2 and self.found.components == 1 and self.found.kind is None:
            self._require_no_hidden_velocity()

    @property
    def fields(self) -> dict[str, int]:
        """The dataset's variables, each with its number of components."""
        return self.physics.fields if self.physics else {"field": self.found.components}

    def convert(self, values: np.ndarray) -> Tensor:
        """The file's frames (sample, time, component, *its shape) as (sample, time, channel, *shape)."""
        frames = self._aligned(values)
        if self._surplus == 1:
            self._require_lossless_curl(frames[:, :, :2])
        return self._in_form(frames)

    def source(self) -> Tensor | None:
        """The steady forcing, shaped like one frame: the file's own, unless a flag changes it."""
        if self.physics is None:
            return None
        flags = {name for name, setting in self.description.settings.items() if setting.origin == "a flag"}
        is_named = self.found.stated.get("forcing", "none") != "none"
        is_replaced = any(name.startswith("forcing") for name in flags) or (is_named and "length" in flags)
        if self.found.source is None or is_replaced:
            return flows.steady_source(self.physics, self.shape)
        values = self.found.cropped(self.found.source.read(slice(1), slice(1)))
        return self._in_form(self._aligned(values, np.dtype(float)))[0, 0].squeeze(0)

    @property
    def _surplus(self) -> int:
        """1 where the file's velocity becomes a vorticity, and -1 where its vorticity becomes a velocity."""
        return self.found.components - sum(max(count, 1) for count in self.fields.values())

    @property
    def _holds_velocity(self) -> bool:
        first = next(iter(self.fields))
        return (first, self._surplus) in (("vorticity", 1), ("velocity", 0))

    def _require_fitting_equation(self) -> None:
        assert self.physics is not None
        ndim = len(self.shape)
        changes_form = ndim == 2 and (next(iter(self.fields)), self._surplus) in (("vorticity", 1), ("velocity", -1))
        if self.physics.ndim != ndim or (self._surplus and not changes_form):
            view = self.found.views[0]
            raise InputError(
                f"{view.name} is read with the axes {view.axes}, and {self.found.components} component(s) in "
                f"{ndim}-D do not fit {self.physics.equation}. See --axes, --variable and --plain."
            )

    def _shifts(self, probe: np.ndarray) -> np.ndarray:
        if self.options.offset:
            self.found.offsets = [self.options.offset]
            self.found.movable = False
        is_forced = self.physics is not None and (self.physics.forcing != "none" or self.found.source is not None)
        cells = self.found.shifts(anchored=is_forced)
        if self.found.movable and not is_forced and has_holes(torch.from_numpy(probe)):
            cells = cells - cells[0]  # gaps cannot be interpolated, and without a forcing any origin serves
        if self.physics is None:
            return np.zeros_like(cells)
        if not np.array_equal(cells, self.found.shifts(anchored=True)):
            self.found.notes.append("the points are kept, so the first of them is the dataset's origin")
        elif np.abs(cells).max() > 0:
            distance = " and ".join(f"{shift:.4g}" for shift in cells[0])
            self.found.notes.append(f"the first point lies {distance} cells from the origin, and is moved there")
        return cells

    def _examine_velocity(self, velocity: Tensor) -> None:
        """Check the box against a velocity (1, 2, axis, *shape), and keep what a vorticity would lose."""
        settings = self.description.settings
        if has_holes(velocity):
            if self._surplus and self.description.origin("form") != "a flag":
                settings["form"] = Setting("velocity", "the gaps")
        elif not velocity.isnan().any():
            require_solenoidal(self.grid, velocity[0], self.description, takes_curl=self._surplus == 1)
            mean = velocity[0, 0].flatten(1).mean(1)
            is_moving = mean.norm() > MEAN_FLOW_ABOVE * velocity[0, 0].square().mean().sqrt()
            if self._surplus and is_moving and self.description.origin("mean_flow") != "a flag":
                settings["mean_flow"] = Setting(mean.tolist(), "the first frame")
        self.physics = self.description.physics

    def _require_no_hidden_velocity(self) -> None:
        """Two samples or frames that only their place names may be the components of a velocity."""
        found = self.found
        for letter, count, second in (("n", found.samples, (1, 0)), ("t", found.frames, (0, 1))):
            if count != 2 or letter not in found.by_place:
                continue
            pair = self._aligned(np.stack([found.frame(0, 0), found.frame(*second)])[:, None]).double()
            if is_solenoidal(self.grid, pair.reshape(1, 2, *self.shape)):
                view = found.views[0]
                raise InputError(
                    f"{view.name} has an axis of length 2 along which it looks like a velocity. Pass --axes "
                    f"{view.axes.replace(letter, 'c')} if it is, or else --axes {view.axes}."
                )

    def _aligned(self, values: np.ndarray, dtype: np.dtype | None = None) -> Tensor:
        """Frames on the points x_i = iL/n, with x before y and this project's sign."""
        frames = torch.from_numpy(np.require(values, dtype or self.dtype, ["C", "W"]))
        frames = shifted(frames, self._cells)
        if self.description.get("flip_sign"):
            frames = -frames
        return frames.mT if self.options.swap_axes else frames

    def _in_form(self, frames: Tensor) -> Tensor:
        if self._surplus == 0:
            return frames
        if has_holes(frames):
            form = "velocity" if self._surplus == 1 else "vorticity"
            raise InputError(f"the {form} has gaps, which a change of form would spread. Pass --form {form}.")
        if self._surplus == 1:
            vorticity = operators.vorticity(self.grid, frames[:, :, :2])
            return torch.cat([vorticity[:, :, None], frames[:, :, 2:]], 2)
        return torch.cat([operators.velocity(self.grid, frames[:, :, 0]), frames[:, :, 1:]], 2)

    def _require_lossless_curl(self, velocity: Tensor) -> None:
        assert self.physics is not None
        drift = velocity.mean((-2, -1)) - velocity.new_tensor(self.physics.mean_flow or (0, 0))
        speed = velocity.square().mean((-3, -2, -1)).sqrt()
        if (drift.norm(dim=-1) > DRIFT_ABOVE * speed).any():
            raise InputError(
                "the mean velocity differs between frames or samples, and a vorticity would lose it. "
                "Pass --form velocity."
            )
