"""Two-layer, Boussinesq, Gray–Scott and Korteweg–de Vries flow against pyqg, Dedalus and exponax."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import closing

import torch
from torch import Tensor

from benchmarks.flow_peers import STAGES
from benchmarks.harness import Bench, Problem, Row
from benchmarks.solver import initial_fields
from torch_cfd.diagnostics import relative_error
from torch_cfd.runs.ensemble import one_thread
from torch_cfd.runs.presets import PRESETS
from torch_cfd.stepping.integrator import Integrator

TARGETS = {"quasi-geostrophic": 8, "boussinesq": 10, "gray-scott": 2, "korteweg-de-vries": 2}
"""How many times faster an evaluation should be."""
AGREEMENT = 1e-4
"""The relative difference up to which a peer has solved the same problem, with its own scheme for the steps."""
MILLISECONDS = 1000


def flows(bench: Bench) -> Iterator[Row]:
    """One evaluation, with its share of a step, at equal retained modes. pyqg and exponax may use every core. Dedalus
    runs as one process, so there we keep to one thread.
    """
    with closing(dataclasses.replace(bench, python=bench.pyqg)) as pyqg:
        for n, steps in ((64, 1000), (256, 60), (512, 30)):
            problem = _problem(bench, "quasi-geostrophic", n, 5e-4, steps, dealias="2/3", hyperviscosity=0)
            yield _race(pyqg, problem, "pyqg", variants=sorted({"1", str(torch.get_num_threads())}))
    unthreaded = dataclasses.replace(bench, python=bench.dedalus, variables={"OMP_NUM_THREADS": "1"})  # as it asks
    with closing(unthreaded) as dedalus, one_thread():
        for n, steps in ((64, 100), (256, 20)):
            yield _race(dedalus, _problem(bench, "boussinesq", n, 2e-3, steps), "dedalus", variants=[""])
    for preset, n, batch, dtype, dt, steps in (
        ("gray-scott", 64, 8, "float32", 0.5, 40),
        ("gray-scott", 256, 1, "float64", 0.5, 20),
        ("korteweg-de-vries", 512, 1, "float64", 1e-5, 2000),
        ("korteweg-de-vries", 256, 64, "float32", 1e-4, 200),
    ):
        problem = _problem(bench, preset, n, dt, steps, batch, dtype=dtype)
        yield _race(bench, problem, "exponax", variants=["", "map"] if batch > 1 else [""])


def targets_are_met(rows: list[Row]) -> bool:
    """Whether each of the `rows` reaches its flow's entry in `TARGETS`."""
    return all(row["ratio"] >= TARGETS[row["case"].split(",")[0]] for row in rows)


def _problem(bench: Bench, preset: str, n: int, dt: float, steps: int, batch: int = 1, **changes: object) -> Problem:
    settings = PRESETS[preset].settings.but(**{"grid": n, "dtype": "float64"} | changes)
    return Problem(settings, initial_fields(settings, batch, bench.device), dt, steps)


def _prepared(problem: Problem) -> Callable[[], Tensor]:
    """Our run from fields to fields. Its tables are built once, as each peer's plans and matrices are."""
    flow = problem.equation
    integrator = Integrator(flow, flow.to_state(problem.initial))

    def run() -> Tensor:
        state = flow.to_state(problem.initial)
        return flow.to_field(integrator.advance(state, 0.0, problem.dt, problem.steps)[:, 0])

    return run


def _race(bench: Bench, problem: Problem, peer: str, variants: list[str]) -> Row:
    """Race the fastest of the peer's `variants`, after checking that each agrees with us."""
    ours = _prepared(problem)
    answer = ours().cpu()
    sizes = " × ".join(map(str, problem.grid.shape))
    label = f"{problem.physics.equation}, {sizes}, batch {len(answer)}, {str(answer.dtype).removeprefix('torch.')}"
    timers = []
    differences = []
    for variant in variants:
        timer, theirs = problem.peer(bench, peer, "etdrk4", variant)
        timers.append(timer)
        differences.append(relative_error(theirs, answer, answer.ndim).item())
        if not differences[-1] < AGREEMENT:
            raise SystemExit(f"{label}: {peer} differs from us by {differences[-1]:.1e}")
    fastest = min(timers, key=lambda timer: timer()) if len(timers) > 1 else timers[0]
    seconds = bench.race({peer: fastest, "ours": bench.timer(ours)})
    evaluations = STAGES * problem.steps
    return {
        "case": label,
        "peer": peer,
        "peer, ms": MILLISECONDS * seconds[peer] / evaluations,
        "ours, ms": MILLISECONDS * seconds["ours"] / evaluations,
        "difference": max(differences),
        "ratio": seconds[peer] / seconds["ours"],
    }
