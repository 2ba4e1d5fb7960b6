"""What a refinement is compared with. Each finished row is kept, so that a stopped run continues."""

import itertools
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.forecasts import ModelForecasts
from finetune.job import problem, timed_solve
from finetune.pipeline.experiments import Experiment
from finetune.refinement import Refinement, refine_frames
from fno.data.windows import first_windows
from fno.io import model_files
from torch_cfd._support.files import replacing
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import BlowUpError
from torch_cfd.storage import Dataset
from torch_cfd.storage.writer import progress

Row = dict[str, float]


class Baselines:
    def __init__(
        self, experiment: Experiment, folder: Path, forecasts: ModelForecasts, refined: Dataset, device: torch.device
    ) -> None:
        self.experiment, self.folder, self.forecasts, self.refined, self.device = (
            experiment,
            folder,
            forecasts,
            refined,
            device,
        )

    def all(self) -> dict[str, dict[str, list[float]]]:
        everyone, few = self.refined.samples, min(self.refined.samples, self.experiment.compared_samples)
        methods: dict[str, tuple[Callable[[int], Row], int]] = {
            "FNO3d, same epochs": (self._fno3d, everyone),
            "refinement without the network": (self._without_network, everyone),
            "solver alone, equal accuracy": (self._equal_accuracy, everyone),
            "solver alone, equal time": (self._equal_time, everyone),
            "the grid's own error": (self._grid_error, everyone),
        }
        for optimizer, norm in itertools.product(("gauss-newton", "lbfgs", "adam"), ("h-1", "l2")):
            methods[f"compared: {optimizer}, {norm}"] = (partial(self._tuned, optimizer, norm), few)
        if self.experiment.preset == "taylor-green":
            methods["refined, against the exact solution"] = (
                lambda member: self._exact(member, self.refined.read(member, -1)),
                everyone,
            )
            methods["RK2/CN at dt = 1e-4, against the exact solution"] = (self._published_solver, everyone)
        with progress("baselines", sum(count for _, count in methods.values()), unit="run") as bar:
            return {name: self._columns(name, method, count, bar.update) for name, (method, count) in methods.items()}

    def _columns(
        self, name: str, method: Callable[[int], Row], count: int, tick: Callable[[], object]
    ) -> dict[str, list[float]]:
        path, job, rows = self.folder / "baselines.json", self.refined.attributes["settings"], []
        for member in range(count):
            stored = json.loads(path.read_text()) if path.exists() else {}
            stored = stored if stored.get("job") == job else {"job": job}
            if (key := f"{name} {member}") not in stored:
                stored[key] = method(member)
                with replacing(path, locked=True) as temporary:
                    temporary.write_text(json.dumps(stored))
            rows.append(stored[key])
            tick()
        return {column: [row[column] for row in rows] for column in rows[0]}

    def _truth(self, member: int) -> Tensor:
        return torch.from_numpy(self.refined.file["truth"][member, -1])

    def _error(self, member: int, frames: Tensor) -> float:
        truth = self._truth(member)
        return relative_error(frames[-1].to(truth), truth, truth.ndim).item()

    def _row(self, member: int, result: Refinement) -> Row:
        estimate, updates = result.report.estimate_after[-1].item(), len(result.report.residuals) - 1
        return {
            "error": self._error(member, result.trajectory),
            "estimate": estimate,
            "seconds": result.seconds,
            "updates": updates,
        }

    def _solve(self, member: int, **options: object) -> tuple[Tensor, float]:
        flow, initial, t0 = problem(self.forecasts, member, self.device)
        return timed_solve(flow, initial, self.refined.times, t0, **options)

    @torch.no_grad()
    def _fno3d(self, member: int) -> Row:
        history, _ = first_windows(self.forecasts.data, [self.forecasts.rows[member]], self.forecasts.in_steps)
        return {
            "error": self._error(
                member, model_files.load(self.folder / "fno3d", self.device)(history.to(self.device))[0]
            )
        }

    def _without_network(self, member: int) -> Row:
        flow, initial, t0 = problem(self.forecasts, member, self.device)
        held_still = initial.expand(len(self.refined.times) + 1, *initial.shape)
        return self._row(
            member, refine_frames(flow, held_still, [t0, *self.refined.times], **dict(self.experiment.tuning))[0]
        )

    def _tuned(self, optimizer: str, norm: str, member: int) -> Row:
        iterations = None if optimizer == "gauss-newton" else self.experiment.compared_iterations
        options = self.experiment.tuning.but(optimizer=optimizer, norm=norm, iterations=iterations)
        return self._row(member, self.forecasts.refine(member, options, self.device))

    def _with_steps(self, member: int, steps: int) -> Row:
        try:
            frames, seconds = self._solve(member, dt=self.refined.spacing / steps)
        except BlowUpError:
            return {"error": math.inf, "seconds": 0.0}
        return {"error": self._error(member, frames), "seconds": seconds}

    def _equal_accuracy(self, member: int) -> Row:
        """The fewest fixed steps, in rises of a fifth, that are as accurate as the refinement."""
        target, steps = self.refined.file["error_after"][member], 1
        most = 2 * self.refined.spacing / self.refined.file["dt"][member]
        while (row := self._with_steps(member, steps))["error"] > target and steps < most:
            steps = math.ceil(1.2 * steps)
        return row

    def _equal_time(self, member: int) -> Row:
        steps = round(self.refined.spacing / self.refined.file["dt"][member])
        share = self.refined.file["seconds"][member] / self._with_steps(member, steps)["seconds"]
        return self._with_steps(member, max(1, int(steps * share)))

    def _grid_error(self, member: int) -> Row:
        """The truth, against a solve from the same frame on a grid twice as fine."""
        flow, initial, t0 = problem(self.forecasts, member, self.device)
        fine = flow.on(flow.grid.resized([2 * n for n in flow.grid.shape]))
        reference, _ = timed_solve(
            fine, fine.grid.resample(initial), self.refined.times[-1:], t0, tolerance=self.experiment.tuning.tolerance
        )
        truth = fine.grid.resample(self._truth(member))
        return {"error": relative_error(truth, reference[-1].cpu(), truth.ndim).item()}

    def _exact(self, member: int, frames: Tensor) -> Row:
        """Taylor–Green vortex number i decays as exp(−2κ²νt), with κ = i + 1."""
        flow, wavenumber = self.experiment.flow, int(self.refined.indices[member]) + 1
        x, y = (wavenumber * c for c in self.refined.equation(member).grid.coordinates())
        shape = (
            2 * wavenumber * x.sin() * y.sin()
            if flow.form == "vorticity"
            else torch.stack([x.sin() * y.cos(), -x.cos() * y.sin()])
        )
        exact = shape * math.exp(-2 * wavenumber**2 * flow.viscosity * self.refined.times[-1])
        return {"error": relative_error(frames[-1].cpu(), exact, exact.ndim).item()}

    def _published_solver(self, member: int) -> Row:
        frames, seconds = self._solve(member, dt=1e-4, stepper="rk2-cn")
        return self._exact(member, frames) | {"seconds": seconds}
