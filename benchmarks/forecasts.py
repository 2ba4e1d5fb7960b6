"""`python -m benchmarks.forecasts [ROW ...]`: the networks' errors beside the published ones.

It resumes after a stop, and a finished row is only read. The flows that `spectral-refiner --scale paper` also trains
on get that command's folders, so neither trains twice.
"""

import argparse
import itertools
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import finetune
import fno
from data_gen import generate
from finetune.pipeline.experiments import EXPERIMENTS
from finetune.pipeline.run import keep_first_epoch
from torch_cfd._support.files import replacing
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import ResolutionWarning
from torch_cfd.stepping.solver import solve
from torch_cfd.storage import Dataset

TRAINING_SAMPLES = 1000
"""Validation takes some of them."""
VALIDATION_SAMPLES = 16
TEST_SAMPLES = 200
REFINED_SAMPLES = 3
IN_STEPS = 10
NOISE_SHARES = (0.02, 0.1)
NOISE_MODES = 4
"""The width of smooth noise's Gaussian spectrum."""
PEER_TRAINING: dict[str, Any] = {"out_steps": 1, "loss": "l2", "learning_rate": 4e-3, "epochs": 1, "rollout": 2}


@dataclass(frozen=True)
class Case:
    """One row of the table.

    Args:
        published: The best error in print, if any.
        target: The error that we hold ourselves to.
        training_data: Where the training data's settings differ from the preset's.
        test_data: The same for the test data.
    """

    published: float | None
    target: float
    training_data: dict[str, Any] = field(default_factory=dict)
    test_data: dict[str, Any] = field(default_factory=dict)


CASES = {
    "fno-1e-5": Case(0.0719, 0.045, training_data={"grid": 128, "dealias": "3/2"}),
    "fno-1e-4": Case(0.1559, 0.075, training_data={"grid": 64}),
    "fno-1e-3": Case(0.0086, 0.0086),
    "forced-turbulence": Case(1.02e-2, 5e-3, test_data={"frames": 50}),
    "decaying-turbulence": Case(None, 0.05, test_data={"frames": 20}),
    "taylor-green": Case(0.194, 0.19),
}


class PeerFNO(nn.Module):
    """neuraloperator's FNO at the size of the FNO paper's 2-D one. From ten frames it predicts the next change."""

    def __init__(self) -> None:
        from neuralop.models import FNO

        super().__init__()
        self.network = FNO(n_modes=(24, 24), in_channels=IN_STEPS, out_channels=1, hidden_channels=20)

    def forward(self, history: Tensor) -> Tensor:
        """From (batch, 10, nx, ny) to (batch, 1, nx, ny)."""
        future: Tensor = history[:, -1:] + self.network(history)
        return future


def fno_paper_row(name: str, folder: Path, columns: list[str]) -> dict[str, float]:
    """The `columns` of the benchmark `name`, in `folder`. Errors are over all output frames together."""
    case = CASES[name]

    def data() -> Path:
        return generate(name, TRAINING_SAMPLES, folder / "data.h5", **case.training_data)

    def test() -> Path:
        return generate(name, TEST_SAMPLES, folder / "test.h5", TRAINING_SAMPLES)

    split = {"held_out": 0, "validation": VALIDATION_SAMPLES}

    def ours() -> dict[str, float]:
        model, minutes = _trained(data(), folder / "model", **split)
        return {"ST-FNO": fno.evaluate(model, test())["all_frames_error"], "minutes": minutes}

    def peer() -> dict[str, float]:
        settings = PEER_TRAINING | split | {"model": PeerFNO}
        _, minutes_per_window = _trained(data(), folder / "peer-trial", windows=1, **settings)
        windows = max(1, round(_kept(folder / "ours.json", ours)["minutes"] / minutes_per_window))
        model, minutes = _trained(data(), folder / "peer", windows=windows, **settings)
        with torch.no_grad():
            error = _mean_error(
                test(), TEST_SAMPLES, lambda history, frames, *_: fno.roll_out(model, history[None], frames)[0]
            )
        return {"neuraloperator's FNO": error, "its minutes": minutes}

    def refined() -> dict[str, float]:
        model = fno.load(folder / "model").requires_grad_(False)

        def tuned(history: Tensor, _: int, flow: Any, t0: float) -> Tensor:
            return finetune.refine(model, history[None], flow, t0=t0)[0].trajectory

        return {
            "before finetune": _mean_error(test(), REFINED_SAMPLES, lambda history, *_: model(history[None])[0]),
            "after finetune": _mean_error(test(), REFINED_SAMPLES, tuned),
        }

    work = {"ours": ours, "peer": peer, "refined": refined}
    row: dict[str, float] = {}
    for column in columns:
        row |= _kept(folder / f"{column}.json", work[column])
    return row


def slides_row(name: str, folder: Path) -> dict[str, float]:
    """The error at the final frame on the fine grid, for the experiment `name`, in `folder`."""
    experiment = EXPERIMENTS[name]["paper"]
    data = generate(experiment.settings, experiment.samples, folder / "data.h5", preset=name)
    after_epoch = partial(keep_first_epoch, folder)
    model, minutes = _trained(data, folder / "model", held_out=0, after_epoch=after_epoch, **experiment.training)
    fine = experiment.settings.but(resolution=experiment.test_resolution, **CASES[name].test_data)
    test = generate(fine, experiment.test_samples, folder / "truth.h5", experiment.samples, preset=name)
    return {"ST-FNO": fno.evaluate(model, test)["error"], "minutes": minutes}


def noise_rows(folder: Path) -> list[dict[str, Any]]:
    """The final frame's error from noisy histories, for the model and the test data in `folder`, and for the solver."""
    model = fno.load(folder / "model")
    with Dataset(folder / "truth.h5") as data:
        flow = data.equation(shape=model.config.shape)
        frames = torch.stack([flow.grid.resample(data.read(row)) for row in range(data.samples)]).float()
    history = frames[:, :IN_STEPS]
    truth = frames[:, IN_STEPS + model.config.out_steps - 1]
    grid = flow.grid
    white = torch.randn(history.shape, generator=torch.Generator().manual_seed(0))
    envelope = torch.exp(-sum(modes**2 for modes in grid.modes()) / (2 * NOISE_MODES**2)).float()
    noises = {"smooth": grid.to_physical(envelope * grid.to_spectral(white)), "white": white}
    rows = []
    for (kind, noise), share in itertools.product(noises.items(), NOISE_SHARES):
        noisy = history + share * history.std() / noise.std() * noise
        with model.inference():
            forecasts = {"ST-FNO": model(noisy), "solver": solve(flow, noisy[:, -1], [model.config.horizon])}
        errors = {name: relative_error(future[:, -1], truth).mean().item() for name, future in forecasts.items()}
        rows.append({"noise": f"{share:.0%}, {kind}", **errors})
    return rows


def _trained(data: Path, out: Path, **settings: Any) -> tuple[fno.Forecaster, float]:
    """A model, and the minutes of processor time that the last start of its training took."""
    record = out.with_name(f"{out.name}-minutes.json")
    start = time.process_time()
    model = fno.train(data, out, **settings).model
    minutes = (time.process_time() - start) / 60
    return model, _kept(record, lambda: {"minutes": minutes})["minutes"]


def _mean_error(path: Path, samples: int, forecast: Callable[[Tensor, int, Any, float], Tensor]) -> float:
    """Of `forecast(history, frames, flow, t0)`, over all frames that follow the first ten."""
    errors = []
    with Dataset(path) as data:
        for row in range(samples):
            history, future = data.read(row).tensor_split([IN_STEPS])
            prediction = forecast(history, len(future), data.equation(row), float(data.times[IN_STEPS - 1]))
            errors.append(relative_error(prediction.to(future), future, future.ndim))
    return torch.stack(errors).mean().item()


def _kept(path: Path, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        text = json.dumps(measure())
        with replacing(path) as unfinished:
            unfinished.write_text(text)
    return dict(json.loads(path.read_text()))


def main() -> int:
    """Print the table. Returns 1 if a row misses its target."""
    parser = argparse.ArgumentParser("python -m benchmarks.forecasts", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="holds a folder for each row (default: runs)")
    parser.add_argument(
        "--beside",
        nargs="*",
        choices=("peer", "refined"),
        default=["peer", "refined"],
        help="further columns of the FNO paper's rows: neuraloperator's FNO, and finetune (default: both)",
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - CASES.keys():
        parser.error(f"unknown row {unknown.pop()!r}")
    warnings.simplefilter("ignore", ResolutionWarning)  # the published grid does not resolve ν = 1e-5 either

    table = []
    for name in options.rows or CASES:
        if name in EXPERIMENTS:
            folder = options.out / f"{name}-paper"
            row = _kept(folder / "ours.json", lambda: slides_row(name, folder))  # noqa: B023
        else:
            row = fno_paper_row(name, options.out / name, ["ours", *options.beside])
        table.append({"": name, "published": CASES[name].published, "target": CASES[name].target, **row})
    print(tabulate(table, "keys", "github", floatfmt=".3g", missingval="-"))
    if "forced-turbulence" in (options.rows or CASES):
        noisy = noise_rows(options.out / "forced-turbulence-paper")
        print("", tabulate(noisy, "keys", "github", floatfmt=".3g"), sep="\n")
    return int(any(not row["ST-FNO"] <= row["target"] for row in table))


if __name__ == "__main__":
    raise SystemExit(main())
