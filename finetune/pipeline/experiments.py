"""The experiments that `spectral-refiner` runs. They load no torch."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune.settings import Tuning
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import Flow


@dataclass(frozen=True)
class Experiment:
    """Train on the first `samples` trajectories of a preset, and test on the `test_samples` that follow.

    With a `test_resolution` those get a float64 file of their own. Otherwise they end the training file.
    """

    preset: str
    samples: int
    test_samples: int
    test_resolution: int | None = None
    out_steps: int | None = None
    flow_changes: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    fno3d: dict[str, Any] = field(default_factory=dict)
    """Where the baseline's size differs from the ST-FNO's."""
    tuning: Tuning = field(default_factory=Tuning)
    compared_samples: int = 0
    """Trajectories on which the optimisers and norms are compared. With none, there are no baselines."""
    compared_iterations: int = 100
    compared_loss: str | None = None
    """A second ST-FNO is trained with this loss, and refined too."""

    @property
    def flow(self) -> Flow:
        return PRESETS[self.preset].flow.but(**self.flow_changes)

    def configured(
        self, samples: int | None, epochs: int | None, form: str, dealias: str, seed: int, tuning: dict[str, Any]
    ) -> Self:
        options = self.tuning.but(**tuning)
        changes = {"form": form, "dealias": dealias, "seed": seed, "stepper": options.stepper}
        training = self.training | {"seed": seed} | ({} if epochs is None else {"epochs": epochs})
        return replace(
            self,
            samples=self.samples if samples is None else samples,
            flow_changes=self.flow_changes | changes,
            training=training,
            tuning=options,
        )


_TIGHT = Tuning(tolerance=1e-10)
_SMALL_NETWORK = {"width": 24, "layers": 4, "learning_rate": 1e-2}

EXPERIMENTS = {
    "forced-turbulence": {
        "small": Experiment("forced-turbulence", 320, 4, training=_SMALL_NETWORK),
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
        "small": Experiment("decaying-turbulence", 40, 2, 256, training={"epochs": 10}, tuning=Tuning(tolerance=1e-6)),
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
        "paper": Experiment("taylor-green", 10, 1, 256, out_steps=40, tuning=_TIGHT, compared_samples=1),
    },
}
