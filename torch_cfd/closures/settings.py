"""The options of `torch-cfd closures`. They load no torch."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from torch_cfd.runs.values import Listed, Settings

ModelName = Literal[
    "shell-damping",
    "spectral-viscosity",
    "smagorinsky",
    "leith",
    "gradient-model",
    "dynamic-smagorinsky",
    "dynamic-leith",
]
MOST_LONG_FRAMES = 10**6


class Comparison(Settings):
    """What to train, and how to judge it."""

    models: Annotated[tuple[ModelName, ...], Listed] = get_args(ModelName)
    """The closures to compare with the plain solver. Those that the equation does not admit are left out."""
    module: str | None = None
    """Also train a closure of your own: package.module:name of a class or function that returns an nn.Module."""
    frames: PositiveInt = 10
    """The length of the forecasts to train on and to score."""
    long_frames: Annotated[int, Field(ge=0, le=MOST_LONG_FRAMES)] = 900
    """The length of the long run, whose mean spectrum is compared with the data's. 0 suits a flow that decays."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The last trajectories, or the last frames of a single one, that are kept for scoring."""
    test_windows: PositiveInt = 24
    """The forecasts that are scored."""
    updates: NonNegativeInt = 60
    """Adam's updates for each closure that is learnt."""
    learning_rate: PositiveFloat = 1e-3
    """For your own module."""
