"""What each comparison trains. It loads no torch."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings
from torch_cfd.runs.wakes import FASTER_AIRFOILS


class Variant(NamedTuple):
    """The `changes` to a study's training settings, and the most `seeds` to run with them."""

    changes: dict[str, Any]
    seeds: int = 3


class Crop(NamedTuple):
    """A window of one long run: its first point `corner`, its `shape`, and the point of a `probe` within it.

    The run is cut in time into this many `pieces`, which serve as trajectories.
    """

    corner: tuple[int, int]
    shape: tuple[int, int]
    probe: tuple[int, int]
    pieces: int


@dataclass(frozen=True)
class Study:
    """Train every variant on one dataset, and roll it out.

    Args:
        settings: What the dataset holds.
        samples: Its trajectories.
        training: The settings that all variants share.
        variants: By label. The first is the baseline of the others.
        frames: The length of a rollout.
        columns: The table's: names from `LABELS`, or "shared" for the log-spectrum error over the baseline's, "early"
            for that of the first frames, "probe" or "weights".
        crop: Train on this window of the dataset, which then is not periodic.
    """

    settings: RunSettings
    samples: int
    training: dict[str, Any]
    variants: dict[str, Variant]
    frames: int
    columns: tuple[str, ...]
    crop: Crop | None = None


_MSE = {"loss": "mse"}
_BALANCED = {"loss": "mse+bsp"}
_BSP = {"loss": "mse+bsp", "bsp_power": 2, "mu": 0.02}


def _bsp_with(eps: float, mu: float) -> tuple[str, Variant]:
    return f"BSP, eps {eps:g}, mu {mu:g}", Variant({"loss": "mse+bsp", "bsp_eps": eps, "mu": mu})


_KURAMOTO_SIVASHINSKY = Study(
    settings=PRESETS["kuramoto-sivashinsky"].settings.but(frames=6250),
    samples=64,
    training={"model": "lstm", "residual": False, "augment": False, "epochs": 30, "held_out": 12, "validation": 8},
    variants={
        "MSE": Variant(_MSE),
        **dict(_bsp_with(*pair) for pair in ((1e-6, 1e-5), (1e-8, 1e-7), (1e-10, 1e-11), (0, 1e-24), (1e-6, 1))),
        "MSE, residual LSTM": Variant({"residual": True}),
    },
    frames=100,
    columns=("rmse", "relative_spectrum_error", "log_spectrum_error"),
)
_KOLMOGOROV = Study(
    settings=PRESETS["kolmogorov"].settings.but(form="velocity", frames=901),
    samples=14,
    training={
        "model": "dcnn",
        "rollout": 4,
        "batch_size": 2,
        "learning_rate": 8e-3,
        "epochs": 5,
        "held_out": 4,
        "validation": 2,
    },
    variants={
        "MSE": Variant(_MSE),
        "BSP": Variant(_BALANCED),
        "BSP, mu 0.02": Variant(_BSP | {"learning_rate": 4e-3}),
        "MMD": Variant({"loss": "mse+mmd"}, seeds=1),
        "Sobolev": Variant({"loss": "mse+sobolev"}, seeds=1),
        "neural ODE": Variant({"model": "node"}, seeds=1),
        "multi-step-penalty ODE": Variant({"model": "mp-node"}, seeds=1),
    },
    frames=900,
    columns=(
        "bounded_frames",
        "one_step_error",
        "log_spectrum_error",
        "shared",
        "relative_spectrum_error",
        "late_autocorrelation",
        "total_variation",
    ),
)
_ISOTROPIC = Study(
    settings=PRESETS["isotropic-turbulence"].settings.but(
        grid=48, viscosity=0.015, diffusivities=(0.015, 0.015), tolerance=1e-3
    ),
    samples=6,
    training={
        "model": "unet",
        "width": 32,
        "rollout": 3,
        "batch_size": 1,
        "learning_rate": 3e-3,
        "epochs": 5,
        "held_out": 2,
        "validation": 1,
    },
    variants={"MSE": Variant(_MSE), "BSP": Variant(_BALANCED), "BSP, mu 0.01": Variant(_BSP | {"mu": 0.01})},
    frames=30,
    columns=(
        "bounded_frames",
        "one_step_error",
        "rmse",
        "log_spectrum_error",
        "relative_spectrum_error",
        "total_variation",
    ),
)
_UNET = {"model": "unet", "width": 36, "learning_rate": 2e-3}
_CVIT = {"model": "cvit", "loss": "mse"}
_WAKE_FRAMES: dict[str, Any] = {"resolution": (800, 300), "spacing": 0.025}
_AIRFOIL = Study(
    settings=FASTER_AIRFOILS[10_000].but(frames=640, **_WAKE_FRAMES),
    samples=1,
    crop=Crop(corner=(310, 40), shape=(400, 200), probe=(130, 105), pieces=16),
    training={"rollout": 5, "batch_size": 1, "epochs": 2, "windows": 20, "held_out": 4, "validation": 1},
    variants={
        "UNet, MSE": Variant(_UNET | _MSE, seeds=1),
        "UNet, BSP": Variant(_UNET | _BALANCED, seeds=1),
        "CViT": Variant(_CVIT | {"rollout": 1, "windows": 24, "learning_rate": 4e-3}, seeds=1),
    },
    frames=39,
    columns=("weights", "bounded_frames", "one_step_error", "early", "log_spectrum_error", "probe"),
)
_PAPER_AIRFOIL = replace(
    _AIRFOIL,
    settings=FASTER_AIRFOILS[23_000].but(frames=960, **_WAKE_FRAMES),
    training=_AIRFOIL.training | {"epochs": 8},
    variants={
        "UNet, MSE": Variant(_UNET | _MSE),
        "UNet, BSP": Variant(_UNET | _BALANCED),
        "CViT": Variant(_CVIT | {"width": 512, "layers": 11, "learning_rate": 5e-4}, seeds=1),
    },
    frames=59,
)


def _paper_size(study: Study, preset: str, **training: Any) -> Study:
    variants = {label: Variant(variant.changes | training) for label, variant in study.variants.items()}
    return replace(study, settings=study.settings.but(**PRESETS[preset].published), variants=variants)


STUDIES = {
    "kuramoto-sivashinsky": {"small": _KURAMOTO_SIVASHINSKY, "paper": _KURAMOTO_SIVASHINSKY},
    "kolmogorov": {
        "small": _KOLMOGOROV,
        "paper": _paper_size(
            _KOLMOGOROV, "kolmogorov", width=64, layers=4, batch_size=32, learning_rate=1e-3, epochs=400
        ),
    },
    "airfoil": {"small": _AIRFOIL, "paper": _PAPER_AIRFOIL},
    "isotropic-turbulence": {
        "small": _ISOTROPIC,
        "paper": _paper_size(
            _ISOTROPIC, "isotropic-turbulence", width=64, layers=5, batch_size=8, learning_rate=5e-4, epochs=400
        ),
    },
}
