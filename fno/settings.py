"""What describes a model and its training. It loads no torch."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from torch_cfd.settings import Settings


class Architecture(Settings):
    """The sizes of a network."""

    model: Literal["st-fno", "fno3d"] = "st-fno"
    """The network. fno3d is the baseline, with a fixed number of frames."""
    in_steps: PositiveInt = 10
    """Input frames."""
    out_steps: PositiveInt = 40
    """Output frames in training, which set the horizon."""
    width: PositiveInt = 20
    """Channels of the latent field."""
    modes: PositiveInt = 12
    """Each spectral convolution keeps the modes from -N to N in space."""
    time_modes: PositiveInt = 5
    """Frequencies kept in time."""
    layers: PositiveInt = 4
    """Space-time spectral convolutions, the lifting one included."""
    latent_steps: PositiveInt = 10
    """Time steps of the latent field."""
    latent_grid: PositiveInt | None = None
    """Points per axis of the latent field, whatever the data's grid. By default about 8/3 of --modes."""

    @property
    def latent_shape(self) -> tuple[int, int]:
        size = self.latent_grid or 4 * -(-2 * self.modes // 3)
        return size, size

    @model_validator(mode="after")
    def _modes_fit(self) -> Self:
        if self.latent_shape[0] <= max(2 * self.modes, 3):
            raise ValueError(f"latent_grid must exceed twice the {self.modes} modes, and be at least 4")
        return self


class ModelConfig(Architecture):
    """A network's sizes, and the data that it is made for."""

    channels: PositiveInt = 1
    spacing: PositiveFloat = 1.0
    """The time between input frames."""
    length: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    divergence_free: bool = False
    """Whether the first two channels are a velocity."""
    encoding_channels: NonNegativeInt = 0
    """Fixed fields that tell the network where it is, such as the forcing."""

    @property
    def horizon(self) -> float:
        return self.out_steps * self.spacing


class Training(Architecture):
    """Everything that determines a trained model, besides the data."""

    epochs: PositiveInt = 10
    """Passes over the training trajectories, with one random window from each."""
    batch_size: PositiveInt = 4
    """Windows per step, over all processes together."""
    learning_rate: PositiveFloat = 1e-2
    """The peak of the one-cycle schedule."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled decay."""
    loss: Literal["l2", "h1", "h2", "h-1"] = "h1"
    """The Sobolev norm of the relative error."""
    augment: bool = True
    """Show each window under a random symmetry of its equation."""
    validation: NonNegativeInt | None = None
    """Trajectories for the validation error. By default a tenth of those not held out."""
    held_out: NonNegativeInt | None = None
    """Trajectories at the end of the file that training never reads. By default a tenth, from 1 to 16."""
    seed: NonNegativeInt = 0
    """For the initial weights and the windows."""


RECIPES: dict[str, dict[str, Any]] = {
    "decaying-turbulence": {"out_steps": 10, "width": 10, "modes": 31, "latent_grid": 64, "epochs": 15},
    "kolmogorov": {"out_steps": 2},
    "taylor-green": {"out_steps": 10, "epochs": 5, "batch_size": 1, "validation": 0},
}
"""Where a preset's datasets change the defaults."""
