"""Time us and the peers in turn, after checking that the answers agree."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_cfd.diagnostics import relative_error
from torch_cfd.grid import Grid
from torch_cfd.runs import flows
from torch_cfd.runs.settings import Physics
from torch_cfd.stepping.solver import solve

Row = dict[str, Any]
AGREEMENT = {torch.float32: 1e-4, torch.float64: 1e-9}


class Bench:
    """What the suites share: the peers' process, a scratch folder and the options."""

    def __init__(self, python: Path, folder: Path, device: str, repeats: int, full: bool, run: Path) -> None:
        self.python, self.folder, self.device, self.repeats, self.full, self.run = (
            python,
            folder,
            device,
            repeats,
            full,
            run,
        )
        self._worker: subprocess.Popen[str] | None = None

    def prepare(
        self, name: str, case: dict[str, Any], initial: Tensor, source: Tensor
    ) -> tuple[Callable[[], float], Tensor]:
        """Build and warm up a peer's run. Returns a timer for it, and its result."""
        arrays, result = self.folder / "arrays.npz", self.folder / "result.npy"
        np.savez(arrays, initial=initial.cpu().numpy(), source=source.cpu().numpy())
        self._ask({"name": name, "case": case | {"device": self.device}, "arrays": str(arrays), "result": str(result)})
        return lambda: self._ask({"name": name}), torch.from_numpy(np.load(result))

    def timer(self, work: Callable[[], object]) -> Callable[[], float]:
        def timed() -> float:
            start = time.perf_counter()
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter() - start

        return timed

    def race(self, timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        """Each contestant's best time, over interleaved rounds. The peers' runs are then forgotten."""
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(self.repeats)]
        if self._worker and self._worker.stdin:
            print(json.dumps({"clear": True}), file=self._worker.stdin, flush=True)
        return {name: min(times[name] for times in rounds) for name in timers}

    def close(self) -> None:
        if self._worker:
            self._worker.communicate()

    def _ask(self, request: dict[str, Any]) -> float:
        if self._worker is None:
            command = [str(self.python), "-E", str(Path(__file__).with_name("peer_worker.py"))]  # -E: no PYTHONPATH
            environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            self._worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        if not (answer := self._worker.stdout.readline()):
            raise SystemExit("the peers' process stopped; its error is above")
        return float(answer)


@dataclass
class Problem:
    """Fixed steps from `initial` (batch, ...), or the gradient of the final frame's sum of squares."""

    physics: Physics
    initial: Tensor
    dt: float
    steps: int
    gradient: bool = False

    def __post_init__(self) -> None:
        self.equation = flows.build_equation(self.physics, self.initial.shape[-self.physics.ndim :])
        self.grid = self.equation.grid
        self.initial = self.equation.to_field(self.equation.to_state(self.initial))

    def ours(self, stepper: str) -> Tensor:
        initial = self.initial.detach().requires_grad_(self.gradient)
        final = solve(self.equation, initial, [self.dt * self.steps], self.dt, stepper)[:, 0]
        return torch.autograd.grad(final.square().sum(), initial)[0] if self.gradient else final

    def peer(self, bench: Bench, peer: str, stepper: str, variant: str = "") -> tuple[Callable[[], float], Tensor]:
        """A peer runs the 3/2 rule as the 2/3 rule on the padded grid. Its result comes back on our grid."""
        theirs = self.grid.padded if self.grid.dealias == "3/2" else self.grid
        source = flows.steady_source(self.physics, theirs.shape)
        source = torch.zeros(theirs.shape) if source is None else source
        case = self.physics.model_dump() | {
            "peer": peer,
            "stepper": stepper,
            "variant": variant,
            "gradient": self.gradient,
        }
        case |= {
            "shape": theirs.shape,
            "length": theirs.length,
            "max_modes": self.grid.max_modes,
            "dt": self.dt,
            "steps": self.steps,
        }
        timer, result = bench.prepare(
            f"{peer} {variant} {self.steps}", case, theirs.resample(self.initial), source.to(self.initial.dtype)
        )
        return timer, self.grid.to_physical(self.grid.retain(Grid(theirs.shape).to_spectral(result))).view(
            self.initial.shape
        )

    def compare(self, bench: Bench, label: str, peers: Mapping[str, str]) -> Row:
        """Race each peer against us with that peer's stepper, and report the peer that comes closest."""
        variants = ["", *["map"] * (len(self.initial) > 1)]
        answers = {stepper: self.ours(stepper).cpu() for stepper in set(peers.values())}
        timers = {stepper: bench.timer(lambda stepper=stepper: self.ours(stepper)) for stepper in answers}  # type: ignore[misc]
        differences = []
        for peer, stepper in peers.items():
            trials = {}
            for variant in variants + [f"{v} checkpoint" for v in variants if self.gradient and peer != "torch-cfd"]:
                timer, answer = self.peer(bench, peer, stepper, variant)
                differences.append(relative_error(answer, answers[stepper], answer.ndim).item())
                if not differences[-1] < AGREEMENT[answer.dtype]:
                    raise SystemExit(f"{label}: {peer} differs from us by {differences[-1]:.1e}")
                trials[timer] = 0.0
            timers[peer] = min(trials, key=lambda timer: timer()) if len(trials) > 1 else timer
        times = bench.race(timers)
        closest = min(peers, key=lambda peer: times[peer] / times[peers[peer]])
        ours = times[peers[closest]]
        row = {"case": label, "steps": self.steps, "closest peer": closest, "peer, s": times[closest], "ours, s": ours}
        return row | {"difference": max(differences), "ratio": times[closest] / ours}
