"""Time us and the peers in turn, after checking that the answers agree."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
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
"""The relative difference up to which a peer has solved the same problem."""


@dataclass
class Bench:
    """What the suites share.

    Args:
        python: The interpreter of the peers' environment.
        folder: For scratch files.
        device: Where all contestants run.
        repeats: The rounds of each race.
        full: Whether to run every combination of cases.
        runs: Holds the folders of finished pipeline runs.
        pyqg: The interpreter of pyqg's environment.
        dedalus: That of Dedalus's.
        variables: Environment variables for the peers.
    """

    python: Path
    folder: Path
    device: str
    repeats: int
    full: bool
    runs: Path
    pyqg: Path = Path(".venv-pyqg/bin/python")
    dedalus: Path = Path(".venv-dedalus/bin/python")
    variables: Mapping[str, str] = field(default_factory=dict)
    _worker: subprocess.Popen[str] | None = field(default=None, init=False)

    def prepare(
        self, name: str, case: dict[str, Any], initial: Tensor, source: Tensor
    ) -> tuple[Callable[[], float], Tensor]:
        """Build and warm up a peer's run. Returns a timer for it, and its result."""
        arrays = self.folder / "arrays.npz"
        result = self.folder / "result.npy"
        np.savez(arrays, initial=initial.cpu().numpy(), source=source.cpu().numpy())
        self._ask({"name": name, "case": case | {"device": self.device}, "arrays": str(arrays), "result": str(result)})
        return lambda: self._ask({"name": name}), torch.from_numpy(np.load(result))

    def timer(self, work: Callable[[], object]) -> Callable[[], float]:
        """A function that runs `work` and returns its seconds."""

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
        """End the peers' process."""
        if self._worker:
            self._worker.communicate()

    def _ask(self, request: dict[str, Any]) -> float:
        if self._worker is None:
            command = [str(self.python), "-E", str(Path(__file__).with_name("peer_worker.py"))]  # -E: no PYTHONPATH
            environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **self.variables}
            self._worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        answer = self._worker.stdout.readline()
        if not answer:
            raise SystemExit("the peers' process stopped; its error is above")
        return float(answer)


@dataclass
class Problem:
    """Fixed steps from `initial` (batch, ...), or the gradient of the final frame's sum of squares.

    With more than one of `calls`, each takes that many `steps` from the last one's result.
    """

    physics: Physics
    initial: Tensor
    dt: float
    steps: int
    gradient: bool = False
    calls: int = 1

    def __post_init__(self) -> None:
        self.equation = flows.build_equation(self.physics, self.initial.shape[-self.physics.ndim :])
        self.grid = self.equation.grid
        self.initial = self.equation.to_field(self.equation.to_state(self.initial))

    def ours(self, stepper: str) -> Tensor:
        """Our result with `stepper`, shaped like `initial`."""
        initial = self.initial.detach().requires_grad_(self.gradient)
        final = initial
        for _ in range(self.calls):
            final = solve(self.equation, final, [self.dt * self.steps], self.dt, stepper)[:, 0]
        return torch.autograd.grad(final.square().sum(), initial)[0] if self.gradient else final

    def peer(self, bench: Bench, peer: str, stepper: str, variant: str = "") -> tuple[Callable[[], float], Tensor]:
        """A timer for a peer's run, and its result on our grid. It runs the 3/2 rule as the 2/3 rule, padded."""
        degree = self.equation.polynomial_term().wiring.degree
        theirs = self.grid.padded_for(degree) if self.grid.dealias == "3/2" else self.grid
        source = flows.steady_source(self.physics, theirs.shape)
        if source is None:
            source = torch.zeros(theirs.shape)
        case = self.physics.model_dump() | {
            "peer": peer,
            "stepper": stepper,
            "variant": variant,
            "gradient": self.gradient,
            "shape": theirs.shape,
            "length": theirs.length,
            "max_modes": self.grid.max_modes,
            "dt": self.dt,
            "steps": self.steps,
            "calls": self.calls,
            "eddy_viscosity": self._eddy_viscosity(),
        }
        name = f"{peer} {variant} {self.steps}"
        timer, result = bench.prepare(name, case, theirs.resample(self.initial), source.to(self.initial.dtype))
        spectrum = self.grid.retain(Grid(theirs.shape).to_spectral(result))
        return timer, self.grid.to_physical(spectrum).view(self.initial.shape)

    def compare(self, bench: Bench, label: str, peers: Mapping[str, str]) -> Row:
        """Race each of the `peers` against us with that peer's stepper, and report the peer that comes closest."""
        answers = {stepper: self.ours(stepper).cpu() for stepper in set(peers.values())}
        timers = {stepper: bench.timer(partial(self.ours, stepper)) for stepper in answers}
        differences = []
        for peer, stepper in peers.items():
            candidates = []
            for variant in self._variants(peer):
                timer, answer = self.peer(bench, peer, stepper, variant)
                difference = relative_error(answer, answers[stepper], answer.ndim).item()
                if not difference < AGREEMENT[answer.dtype]:
                    raise SystemExit(f"{label}: {peer} differs from us by {difference:.1e}")
                differences.append(difference)
                candidates.append(timer)
            timers[peer] = min(candidates, key=lambda timer: timer()) if len(candidates) > 1 else candidates[0]
        times = bench.race(timers)
        ratios = {peer: times[peer] / times[stepper] for peer, stepper in peers.items()}
        closest = min(ratios, key=ratios.__getitem__)
        return {
            "case": label,
            "steps": self.steps * self.calls,
            "closest peer": closest,
            "peer, s": times[closest],
            "ours, s": times[peers[closest]],
            "difference": max(differences),
            "ratio": ratios[closest],
        }

    def _eddy_viscosity(self) -> dict[str, Any] | None:
        """The closure's name, and what multiplies the size of its gradient."""
        closure = self.equation.closure
        if closure is None:
            return None
        scale = (closure.coefficient * closure.length(self.grid)) ** closure.power
        return {"name": type(closure).__name__, "scale": scale}

    def _variants(self, peer: str) -> list[str]:
        """The ways to run a peer, of which its fastest counts: batched or sample by sample, and with checkpoints."""
        variants = ["", "map"] if len(self.initial) > 1 else [""]
        if self.gradient and peer != "torch-cfd":
            variants += [f"{variant} checkpoint" for variant in variants]
        return variants
