"""The solver against exponax, jax-cfd and torch-cfd."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Bench, Problem, Row
from torch_cfd.diagnostics import relative_error
from torch_cfd.errors import BlowUpError
from torch_cfd.runs import flows
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings
from torch_cfd.stepping.solver import solve

PEERS = {"exponax": "etdrk4", "jax-cfd": "rk2-cn", "torch-cfd": "rk2-cn"}
SHAPES = [(64, 64), (96, 96), (250, 250), (256, 256), (384, 256), (512, 512), (1024, 1024)]
CASES = [
    ((64, 64), 1, "float32", "2/3"),
    ((64, 64), 16, "float32", "2/3"),
    ((64, 64), 16, "float64", "3/2"),
    ((96, 96), 1, "float64", "3/2"),
    ((96, 96), 16, "float32", "3/2"),
    ((250, 250), 1, "float32", "3/2"),
    ((250, 250), 16, "float64", "2/3"),
    ((256, 256), 1, "float32", "2/3"),
    ((256, 256), 16, "float32", "2/3"),
    ((384, 256), 1, "float64", "2/3"),
    ((512, 512), 1, "float64", "3/2"),
    ((1024, 1024), 1, "float32", "2/3"),
]
"""Each size, batch, precision and rule at least once. `--full` runs every combination."""
TARGET_ERROR = 1e-6
LARGE_STEPS = 50
POINT_STEPS = 6_000_000
"""The work in a case, which its number of steps is chosen for."""


def initial_fields(settings: RunSettings, batch: int, device: str) -> Tensor:
    """The first `batch` initial fields of `settings`, in its precision on `device`."""
    fields = torch.stack([flows.initial_field(settings, index) for index in range(batch)])
    return fields.to(device, getattr(torch, settings.dtype))


def case_label(settings: RunSettings, batch: int) -> str:
    return f"{' × '.join(map(str, settings.computing_shape))}, batch {batch}, {settings.dtype}, {settings.dealias}"


def _turbulence(
    bench: Bench, shape: tuple[int, int], batch: int, dtype: str, dealias: str, gradient: bool = False
) -> Row:
    settings = PRESETS["decaying-turbulence"].settings.but(grid=shape, dtype=dtype, dealias=dealias, drag=0.1)
    steps = 100 if gradient else min(500, max(20, POINT_STEPS // (math.prod(shape) * batch)))
    problem = Problem(settings, initial_fields(settings, batch, bench.device), 0.25 / max(shape), steps, gradient)
    is_square = shape[0] == shape[1]
    peers = {peer: stepper for peer, stepper in PEERS.items() if is_square or peer != "exponax"}
    return problem.compare(bench, case_label(settings, batch), peers)


def steps(bench: Bench) -> Iterator[Row]:
    """`solve`, with the same scheme, step and retained modes."""
    for case in itertools.product(SHAPES, (1, 16), ("float32", "float64"), ("2/3", "3/2")) if bench.full else CASES:
        yield _turbulence(bench, *case)


def large(bench: Bench) -> Iterator[Row]:
    """Runs that fill a GPU, beside exponax."""
    cases = [
        ("decaying-turbulence", 64, 256, "float32", "2/3"),
        ("decaying-turbulence", 256, 32, "float32", "3/2"),
        ("decaying-turbulence", 2048, 1, "float32", "2/3"),
        ("decaying-turbulence", 1024, 1, "float64", "3/2"),
        ("taylor-green-3d", 192, 1, "float32", "2/3"),
    ]
    for preset, n, batch, dtype, dealias in cases:
        settings = PRESETS[preset].settings.but(grid=n, dtype=dtype, dealias=dealias)
        problem = Problem(settings, initial_fields(settings, batch, bench.device), 0.25 / n, LARGE_STEPS)
        yield problem.compare(bench, case_label(settings, batch), {"exponax": "etdrk4"})


def gradient(bench: Bench) -> Iterator[Row]:
    """The gradient through 100 steps."""
    for shape, batch in (((64, 64), 16), ((256, 256), 1)):
        yield _turbulence(bench, shape, batch, "float32", "2/3", gradient=True)


def equations(bench: Bench) -> Iterator[Row]:
    """The 1-D and 3-D equations, beside exponax."""
    cases = [
        ("burgers", 256, 1, "float64", 1e-3, 2000),
        ("burgers", 4096, 16, "float32", 1e-4, 200),
        ("kuramoto-sivashinsky", 64, 1, "float64", 5e-3, 2000),
        ("kuramoto-sivashinsky", 1024, 64, "float32", 5e-3, 200),
        ("taylor-green-3d", 32, 1, "float64", 2e-2, 50),
        ("taylor-green-3d", 128, 1, "float32", 1e-2, 10),
    ]
    for preset, n, batch, dtype, dt, count in cases:
        settings = PRESETS[preset].settings.but(grid=n, dtype=dtype, dealias="2/3", initial="log-normal")
        if preset == "kuramoto-sivashinsky":
            settings = settings.but(length=22 * n / 64)  # the same resolution in a longer box
        problem = Problem(settings, initial_fields(settings, batch, bench.device), dt, count)
        yield problem.compare(bench, f"{settings.equation}, {case_label(settings, batch)}", {"exponax": "etdrk4"})


def accuracy(bench: Bench) -> Iterator[Row]:
    """Time to an error of 1e-6: our own choice of steps, against each peer's best scheme at its largest good step."""
    for preset, shape, batch, horizon in (("forced-turbulence", 96, 4, 8.0), ("decaying-turbulence", 256, 1, 0.55)):
        settings = PRESETS[preset].settings.but(grid=shape, dtype="float64", dealias="2/3")
        equation = flows.build_equation(settings, settings.computing_shape)
        initial = solve(equation, initial_fields(settings, batch, bench.device), [settings.warmup], tolerance=1e-4)[
            :, 0
        ]
        yield _race_to_accuracy(
            bench, f"{preset}, {case_label(settings, batch)}", Problem(settings, initial, horizon, 1)
        )


def _race_to_accuracy(bench: Bench, label: str, whole: Problem) -> Row:
    def adaptive(tolerance: float) -> Tensor:
        return solve(whole.equation, whole.initial, [whole.dt], tolerance=tolerance)[:, 0]

    truth = adaptive(1e-11).cpu()

    def error(result: Tensor) -> float:
        return relative_error(result.cpu(), truth).max().item()

    def split(count: int) -> Problem:
        return Problem(whole.physics, whole.initial, whole.dt / count, count)

    def good(stepper: str, count: int) -> bool:
        try:
            return error(split(count).ours(stepper)) <= TARGET_ERROR
        except BlowUpError:
            return False

    runs = {f"ours {tolerance:g}": partial(adaptive, tolerance) for tolerance in (1e-4, 1e-5, 1e-6, 1e-7, 1e-8)}
    errors = {name: error(run()) for name, run in runs.items()}
    timers = {name: bench.timer(run) for name, run in runs.items()}
    for peer, stepper in (("exponax", "etdrk4"), ("jax-cfd", "rk4-cn")):
        # The same scheme errs alike in our solver, which finds the peer's fewest steps sooner.
        counts = (round(16 * 1.05**rung) for rung in itertools.count())
        fewest = next(count for count in counts if good(stepper, count))
        for factor in (1, 2):
            timers[f"{peer} {factor}"], result = split(factor * fewest).peer(bench, peer, stepper, "map")
            errors[f"{peer} {factor}"] = error(result)
    times = bench.race(timers)
    peer = min(("exponax 1", "jax-cfd 1"), key=times.__getitem__)
    ours = "ours 1e-06"
    if max(errors[peer], errors[ours]) > TARGET_ERROR:
        raise SystemExit(f"{label}: the errors are {errors[ours]:.1e} for us and {errors[peer]:.1e} for the peer")
    curves = [{"solver": name.split()[0], "seconds": times[name], "error": errors[name]} for name in errors]
    row = {"case": label, "closest peer": peer.split()[0], "peer, s": times[peer], "peer's error": errors[peer]}
    return row | {
        "ours, s": times[ours],
        "our error": errors[ours],
        "ratio": times[peer] / times[ours],
        "curves": curves,
    }
