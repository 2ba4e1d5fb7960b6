"""The experiments that `spectral-refiner` runs. They load no torch."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune.settings import Tuning
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings

TEST_FRAMES = 20
TEST_TOLERANCE = 1e-7
"""A test file's own steps are this accurate, so that its frames count as exact."""


@dataclass(frozen=True)
class Experiment:
    """Train on a preset's first trajectories, and test on those that follow.

    Args:
        preset: The flow.
        samples: Trajectories for training and validation.
        test_samples: Trajectories for testing.
        test_resolution: Give those a float64 file of their own, on this grid. Otherwise they end the training file.
        out_steps: Frames over the horizon in testing.
        run_changes: Where the data differ from the preset's.
        training: Where training differs from its defaults.
        fno3d: The settings of an FNO3d that is trained as a baseline, if one is.
        tuning: How to refine.
        compared_samples: Trajectories on which optimisers and norms are compared. With none, there are no baselines.
        compared_iterations: What Adam and L-BFGS get there.
        compared_loss: A second ST-FNO is trained with this loss, and refined too.
    """

    preset: str
    samples: int
    test_samples: int
    test_resolution: int | None = None
    out_steps: int | None = None
    run_changes: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    fno3d: dict[str, Any] | None = None
    tuning: Tuning = field(default_factory=Tuning)
    compared_samples: int = 0
    compared_iterations: int = 100
    compared_loss: str | None = None

    @property
    def settings(self) -> RunSettings:
        """Those of the training data."""
        return PRESETS[self.preset].settings.but(**self.run_changes)

    @property
    def test_settings(self) -> RunSettings:
        """Those of the test file, for an experiment with a `test_resolution`."""
        tolerance = min(self.settings.tolerance, TEST_TOLERANCE)
        return self.settings.but(
            resolution=self.test_resolution, dtype="float64", frames=TEST_FRAMES, tolerance=tolerance
        )

    def configured(
        self, samples: int | None, epochs: int | None, form: str, dealias: str, seed: int, tuning: dict[str, Any]
    ) -> Self:
        """This experiment with the command's flags. Those that are None keep its own values."""
        options = self.tuning.but(**tuning)
        changes = {"form": form, "dealias": dealias, "seed": seed, "stepper": options.stepper}
        training = self.training | {"seed": seed}
        if epochs is not None:
            training["epochs"] = epochs
        return replace(
            self,
            samples=self.samples if samples is None else samples,
            run_changes=self.run_changes | changes,
            training=training,
            tuning=options,
        )


_TIGHT = Tuning(tolerance=1e-10)

EXPERIMENTS = {
    "forced-turbulence": {
        "small": Experiment("forced-turbulence", 320, 4),
        "paper": Experiment(
            "forced-turbulence",
            1280,
            16,
            256,
            fno3d={"width": 20, "modes": 8, "layers": 4, "latent_grid": 20, "learning_rate": 1e-2},
            compared_samples=2,
        ),
    },
    "decaying-turbulence": {
        "small": Experiment(
            "decaying-turbulence", 40, 2, 256, training={"epochs": 10, "windows": 12}, tuning=Tuning(tolerance=1e-6)
        ),
        "paper": Experiment(
            "decaying-turbulence",
            1088,
            16,
            256,
            tuning=Tuning(tolerance=1e-6),
            compared_samples=1,
            compared_iterations=25,
        ),
    },
    "taylor-green": {
        "small": Experiment("taylor-green", 10, 1, out_steps=40),
        "paper": Experiment("taylor-green", 10, 1, 256, out_steps=40, fno3d={}, tuning=_TIGHT, compared_samples=1),
    },
}
