"""What describes a model and its training. It loads no torch."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from torch_cfd._support.plugins import is_reference
from torch_cfd.runs.settings import Settings

FOURIER_MODELS = ("st-fno", "fno3d")
CUSTOM = "custom"
"""The name of a user's own module or loss function in the settings."""
CARRYING_SETTINGS = ("carry_step", "oversampling", "retrace", "unroll")
DIRECT_SETTINGS = ("time_modes", "latent_steps")
"""An ST-FNO has these if it draws all frames at once, and the ones above if it carries the field."""
MODEL_SETTINGS = {
    "st-fno": ("width", "layers", "modes", "latent_grid", "carry", *CARRYING_SETTINGS, *DIRECT_SETTINGS),
    "fno3d": ("width", "layers", "modes", "time_modes", "latent_grid"),
    "dcnn": ("width", "layers", "residual"),
    "unet": ("width", "layers", "residual"),
    "cvit": ("width", "layers", "residual"),
    "lstm": ("width", "layers", "residual"),
    "node": ("width", "layers"),
    "mp-node": ("width", "layers"),
    CUSTOM: (),
}
"""The sizes that each model has, besides its numbers of frames. It refuses the others."""
SHORTEST_SHARE = 0.6
"""Of a training with `unroll`: its first part has the shortest windows, whose updates cost least."""
BSP_BALANCE = 0.5
"""Against such a pull the first term's error settles at most √1.25 times as high, or 12% more."""
MOST_SUBSTEPS = 64
TYPED_PRECISION = 0.02
"""Lets 0.33 stand for a third."""
SOBOLEV_ORDERS = {"h-1": -1, "h-0.5": -0.5, "l2": 0, "h1": 1, "h2": 2}
LEADING_LOSSES = ("mse", *SOBOLEV_ORDERS, "sobolev", "relative-fft", "relative-sobolev", "residual")
ADDED_LOSSES = ("bsp", "fft", "mmd")
"""Each is blind to part of the error, so none stands alone."""


class Architecture(Settings):
    """The sizes of a network. `MODEL_SETTINGS` says which of them each model has."""

    model: Literal["st-fno", "fno3d", "dcnn", "unet", "cvit", "lstm", "node", "mp-node", "custom"] = "st-fno"
    """The network. custom stands for a user's own module."""
    in_steps: PositiveInt = 10
    """Input frames."""
    out_steps: PositiveInt = 40
    """Output frames of one call in training, which set the horizon."""
    width: PositiveInt = 20
    """Channels of the latent field, or the LSTM's hidden units."""
    layers: PositiveInt = 4
    """Spectral convolutions, dilated blocks, UNet levels, attention blocks or LSTM layers."""
    residual: bool = True
    """For dcnn, unet, cvit and lstm: predict the change since the last frame, and not the frame itself."""
    modes: PositiveInt = 12
    """For the FNOs: each spectral convolution keeps the modes from -N to N in space."""
    time_modes: PositiveInt = 5
    """For the FNOs: frequencies that it keeps in time."""
    latent_steps: PositiveInt = 10
    """For st-fno: time steps of the latent field."""
    latent_grid: PositiveInt | None = None
    """For the FNOs: points per axis of the latent field. By default it follows the data's spectrum, or is about 8/3
    of a given --modes.
    """
    carry: bool = False
    """For st-fno: step through the horizon, and carry the last frame along a learnt displacement."""
    carry_step: PositiveFloat = 1.0
    """With --carry: the frames that one step spans, 1/n or n. By default it follows how fast the data change."""
    oversampling: Annotated[float, Field(ge=1, le=8)] = 1.5
    """With --carry: the field is carried on a grid that is at least this many times as fine as the training data's."""
    retrace: Annotated[int, Field(ge=0, le=8)] = 2
    """With --carry: iterations that move the displacement from where a particle starts to where it arrives."""

    @property
    def latent_points(self) -> int:
        """Per axis, of the grid on which an FNO computes."""
        return self.latent_grid or 4 * math.ceil(2 * self.modes / 3)

    @property
    def stride(self) -> int:
        """Every this many frames, one lies at the end of a carrying step."""
        return max(1, round(self.carry_step))

    @property
    def substeps(self) -> int:
        """The carrying steps from one such frame to the next."""
        return max(1, round(1 / self.carry_step))

    @field_validator("carry_step")
    @classmethod
    def _lands_on_frames(cls, step: float) -> float:
        ratio = max(step, 1 / step)
        if ratio > MOST_SUBSTEPS or not math.isclose(ratio, round(ratio), rel_tol=TYPED_PRECISION):
            raise ValueError(f"carry_step must be n or 1/n, for a whole number n up to {MOST_SUBSTEPS}")
        return float(round(ratio)) if step >= 1 else 1 / round(ratio)

    @model_validator(mode="after")
    def _modes_fit(self) -> Self:
        if self.latent_points <= max(2 * self.modes, 3):
            raise ValueError(f"latent_grid must exceed twice the {self.modes} modes, and be at least 4")
        return self


class ModelConfig(Architecture):
    """A network's sizes, and the data that it is made for."""

    channels: PositiveInt = 1
    """Fields in a frame, with each component counted."""
    spacing: PositiveFloat = 1.0
    """The time between input frames."""
    length: tuple[PositiveFloat, ...] = (1.0, 1.0)
    """The sides of the box."""
    shape: tuple[PositiveInt, ...] = (64, 64)
    """The training grid. Of our models, only the FNOs run on others."""
    periodic: bool = True
    """Whether the fields wrap around the box."""
    divergence_free: bool = False
    """Whether the first channels are a velocity, which the output keeps divergence-free."""
    encoding_channels: NonNegativeInt = 0
    """Fixed fields that tell the network where it is, such as the forcing."""
    standardised: bool = False
    """Whether the network and its losses see each channel without its mean, in units of its deviation."""
    points: bool = False
    """Whether a carrying model's frames are point samples of the flow, and not truncations of it."""
    viscosities: tuple[PositiveFloat, PositiveFloat] | None = None
    """The range of the viscosity, if a carrying model takes it as an input."""

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """The grid on which an FNO computes."""
        return (self.latent_points,) * self.ndim

    @property
    def horizon(self) -> float:
        """The time from the last input frame to the last output frame."""
        return self.out_steps * self.spacing

    @property
    def ndim(self) -> int:
        """The number of space dimensions."""
        return len(self.length)


class Training(Architecture):
    """Everything that determines a trained model, besides the data."""

    epochs: PositiveInt = 10
    """Passes over the training trajectories."""
    windows: PositiveInt | None = None
    """Random windows from each trajectory in an epoch. By default 1 for the FNOs; other models, and one long run,
    fill 256 batches.
    """
    batch_size: PositiveInt = 4
    """Windows per step, over all processes together."""
    learning_rate: PositiveFloat = 1e-2
    """The peak of the one-cycle schedule."""
    optimizer: Literal["adamw", "soap"] = "adamw"
    """soap is Adam in each weight's own eigenbasis. It suits a network with few weights, such as a carrying one."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled decay."""
    clip: PositiveFloat | None = None
    """The largest norm of the gradient."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the network's products in training. bfloat16 is faster only on hardware that has it."""
    loss: str = "h1"
    """One of mse, l2, h1, h2, h-0.5, h-1, sobolev, relative-fft, relative-sobolev and residual, plus any of those or
    of bsp, fft and mmd, as in mse+bsp. A term of your own is package.module:function.
    """
    mu: NonNegativeFloat = 1.0
    """The weight of the loss's terms after the first."""
    bsp_balance: PositiveFloat | None = None
    """Lower BSP's weight where needed, so that it pulls on a forecast at most this share as hard as the first term
    does. It is 0.5 unless --mu is given.
    """
    bsp_eps: NonNegativeFloat | None = None
    """BSP's epsilon, in the data's units. By default it scales with the fields' power."""
    bsp_power: float = 0.0
    """BSP weights its shells by this power of k."""
    bsp_log_shells: PositiveInt | None = None
    """Give BSP this many logarithmic shells. By default it has one for each integer wavenumber."""
    rollout: PositiveInt = 1
    """Calls of the model on its own output. Their number grows from 1 to this during training."""
    unroll: PositiveInt | None = None
    """With --carry: train on the first frames of the horizon only. Their number grows to this during training."""
    noise: NonNegativeFloat = 0.0
    """Add white noise to each input frame in training, of up to this share of the frame's own size."""
    discount: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The error of call t is scaled by discount^(t - 1) in the loss's first term."""
    pushforward: bool = True
    """Cut the gradient between calls."""
    penalty: PositiveFloat | None = None
    """Train by multi-step penalty: restart the rollout every two calls, with a penalty on the jump that grows to
    this.
    """
    augment: bool = True
    """Show each window under a random symmetry of its equation."""
    validation: NonNegativeInt | None = None
    """Trajectories for the validation error. By default a tenth of those not held out."""
    held_out: NonNegativeInt | None = None
    """Trajectories at the end of the file that training never reads. By default a tenth, from 1 to 16."""
    seed: NonNegativeInt = 0
    """For the initial weights and the windows."""

    @property
    def terms(self) -> list[str]:
        """The names of the loss's terms."""
        return self.loss.split("+")

    @property
    def window_frames(self) -> int:
        """The frames that go in, and all that a rollout gives."""
        return self.in_steps + self.rollout * self.out_steps

    def calls(self, position: float) -> int:
        """The calls of the model in a rollout.

        Args:
            position: The share of the training that is done.
        """
        return self.rollout if self.penalty else min(self.rollout, 1 + int(position * self.rollout))

    def unrolled(self, position: float) -> int | None:
        """The frames that a carrying model is trained on, or None for its whole horizon.

        Args:
            position: The share of the training that is done.
        """
        if self.unroll is None:
            return None
        most = max(1, min(self.unroll, self.out_steps) // self.stride)
        growth = max(0.0, position - SHORTEST_SHARE) / (1 - SHORTEST_SHARE)
        return self.stride * min(most, 1 + math.ceil(growth * (most - 1)))

    @property
    def labels_needed(self) -> int:
        """The fewest true frames that must follow a history. The residual judges the frames that have none."""
        if "residual" not in self.terms:
            return self.rollout * self.out_steps
        return 0 if set(self.terms) == {"residual"} else 1

    def frames_read(self, available: int) -> int:
        """The length of a training window.

        Args:
            available: The frames of a trajectory.
        """
        return min(self.window_frames, available) if self.labels_needed else self.in_steps

    @model_validator(mode="after")
    def _steps_fit(self) -> Self:
        if self.unroll is not None and (self.rollout > 1 or "residual" in self.terms):
            raise ValueError("unroll trains on part of the horizon, and a rollout or the residual needs all of it")
        return self

    @field_validator("loss")
    @classmethod
    def _names_known_terms(cls, loss: str) -> str:
        terms = [term.strip() for term in loss.split("+")]
        terms = [term if is_reference(term) else term.lower() for term in terms]
        for term in terms:
            if term not in (*LEADING_LOSSES, *ADDED_LOSSES, CUSTOM) and not is_reference(term):
                raise ValueError(f"unknown term {term!r}; choose from {', '.join(LEADING_LOSSES + ADDED_LOSSES)}")
        if terms[0] in ADDED_LOSSES:
            raise ValueError(f"{terms[0]} is blind to part of the error, so it follows another term: mse+{terms[0]}")
        return "+".join(terms)


PRESET_RECIPES: dict[str, dict[str, Any]] = {
    "forced-turbulence": {"width": 40, "layers": 10, "modes": 6, "latent_grid": 20, "learning_rate": 4e-3},
    "decaying-turbulence": {"out_steps": 10, "width": 10, "modes": 31, "latent_grid": 64, "epochs": 15},
    "kolmogorov": {"out_steps": 2},
    "taylor-green": {"out_steps": 10, "epochs": 5, "batch_size": 1, "validation": 0},
}
"""Where a preset's datasets change the defaults of the Fourier models that draw all frames at once."""

CARRYING_RECIPE: dict[str, Any] = {
    "carry": True,
    "width": 16,
    "layers": 2,
    "retrace": 0,
    "noise": 0.01,
    "learning_rate": 7e-3,
    "optimizer": "soap",
    "loss": "l2",
    "clip": 1.0,
}
CARRYING_SIZES = {
    1: {"modes": 24, "latent_grid": 64},
    2: {"modes": 8, "latent_grid": 24},
    3: {"modes": 4, "latent_grid": 12, "batch_size": 1},
}
"""By the number of dimensions."""
_FNO_PAPER: dict[str, Any] = {"windows": 2, "modes": 11, "loss": "h-1", "noise": 0}
_SMOOTH_FLOW: dict[str, Any] = {"windows": 2, "latent_grid": 16, "oversampling": 1}
CARRIED_PRESETS: dict[str, dict[str, Any]] = {
    "forced-turbulence": _SMOOTH_FLOW | {"modes": 6},
    "decaying-turbulence": {"out_steps": 10, "windows": 2, "modes": 15, "latent_grid": 32, "oversampling": 2.5},
    "taylor-green": {"out_steps": 10, "epochs": 5, "batch_size": 1, "validation": 0, "windows": 1, "noise": 0},
    "fno-1e-3": _SMOOTH_FLOW | {"modes": 7, "noise": 0},
    "fno-1e-4": _FNO_PAPER,
    "fno-1e-5": _FNO_PAPER | {"oversampling": 2},
}
"""The presets on which an ST-FNO carries the field by default, with their own settings."""
CARRIED_STEPS = {
    "forced-turbulence": (0.4, 6),
    "decaying-turbulence": (0.055, 4),
    "fno-1e-3": (0.25, 6),
    "fno-1e-4": (0.25, 4),
    "fno-1e-5": (0.25, 3),
}
"""For a preset, the time that a carrying step should span, and the steps or frames to which training unrolls."""

FINER_NETWORKS: tuple[dict[str, int], ...] = (
    {"width": 20, "layers": 4, "modes": 12, "latent_grid": 32},
    {"width": 16, "layers": 4, "modes": 16, "latent_grid": 48},
    {"width": 10, "layers": 4, "modes": 31, "latent_grid": 64},
)
"""What an FNO's default sizes go on to while its latent grid cuts off too much. Each has 10 to 16 million weights."""

_STEPWISE = {"in_steps": 1, "out_steps": 1, "loss": "mse", "learning_rate": 2e-3, "clip": 1.0}
MODEL_RECIPES: dict[str, dict[str, Any]] = {
    "dcnn": _STEPWISE | {"width": 32, "layers": 2},
    "unet": _STEPWISE | {"width": 16, "layers": 3},
    "cvit": _STEPWISE | {"width": 64, "layers": 3, "learning_rate": 1e-3},
    "lstm": _STEPWISE | {"width": 128, "layers": 2, "in_steps": 4, "batch_size": 64},
    "node": _STEPWISE | {"width": 32, "layers": 1},
    "mp-node": _STEPWISE | {"width": 32, "layers": 1, "rollout": 4, "pushforward": False, "penalty": 10.0},
    CUSTOM: {"out_steps": 10, "learning_rate": 2e-3, "clip": 1.0},
}
"""The other models' defaults."""
