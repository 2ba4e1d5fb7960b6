"""The solver as it is used beside plain long runs: step by step, with closures, and with unsteady forcings."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_cfd as cfd
from benchmarks.harness import Bench, Problem, Row
from benchmarks.solver import case_label, initial_fields
from torch_cfd.diagnostics import relative_error
from torch_cfd.runs.presets import PRESETS
from torch_cfd.runs.settings import RunSettings

EXPONAX = {"exponax": "etdrk4"}
STAGES = 4
DT = 0.004
STEPS = 100
MODULE_COST = 1.4
BUILT_IN_COST = 2.0
FUNCTION_COST = 3.0
"""The targets."""


def _settings(n: int = 64, **changes: object) -> RunSettings:
    return PRESETS["decaying-turbulence"].settings.but(grid=(n, n), dtype="float32", dealias="2/3", drag=0.1, **changes)


def calls(bench: Bench) -> Iterator[Row]:
    """One step for each call of `solve`, in a loop, beside a jitted step. Both go from field to field."""
    for n, batch in ((64, 1), (64, 8), (256, 1)):
        settings = _settings(n)
        problem = Problem(settings, initial_fields(settings, batch, bench.device), 0.25 / n, 1, calls=STEPS)
        yield problem.compare(bench, case_label(settings, batch), EXPONAX)


def closures(bench: Bench) -> Iterator[Row]:
    """The built-in eddy viscosities, beside the same terms in exponax's jitted loop."""
    for name, batch, gradient in itertools.product(("smagorinsky", "leith"), (1, 8), (False, True)):
        settings = _settings(parameters={"closure": name})
        problem = Problem(settings, initial_fields(settings, batch, bench.device), DT, STEPS, gradient)
        yield problem.compare(bench, f"{name}, {case_label(settings, batch)}" + ", gradient" * gradient, EXPONAX)


class Smagorinsky(torch.nn.Module):
    """Smagorinsky's source of vorticity on an n × n box of side 2π, as a user might write it."""

    def __init__(self, n: int) -> None:
        super().__init__()
        kx = torch.fft.fftfreq(n, 1 / n)[:, None]
        ky = torch.fft.rfftfreq(n, 1 / n)
        self.register_buffer("stream", (kx**2 + ky**2).reciprocal().nan_to_num(posinf=0.0))
        self.register_buffer("stretch", 2 * kx * ky)
        self.register_buffer("shear", ky**2 - kx**2)
        self.length = torch.nn.Parameter(torch.tensor(0.17 * 2 * torch.pi / n))

    def forward(self, vorticity: Tensor) -> Tensor:
        stream = self.stream * torch.fft.rfft2(vorticity)
        stretch = torch.fft.irfft2(self.stretch * stream)
        shear = torch.fft.irfft2(self.shear * stream)
        viscosity = self.length**2 * (stretch**2 + shear**2).sqrt()
        source = self.stretch * torch.fft.rfft2(viscosity * stretch) + self.shear * torch.fft.rfft2(viscosity * shear)
        return -torch.fft.irfft2(source)


def modules(bench: Bench) -> Iterator[Row]:
    """A closure that is a user's `nn.Module`, against the time of that module's own calls."""
    steps = 50
    settings = _settings()
    module = Smagorinsky(64).to(bench.device)
    flow = cfd.NavierStokes2D(cfd.Grid((64, 64), dealias="2/3"), 1e-3, closure=module)

    def run(initial: Tensor) -> Tensor:
        return cfd.solve(flow, initial, [steps * DT], DT)

    def alone(initial: Tensor) -> Tensor:
        return sum((module(initial) for _ in range(STAGES * steps - 1)), module(initial))

    def timed(function: Callable[[Tensor], Tensor], initial: Tensor) -> None:
        with torch.set_grad_enabled(initial.requires_grad):
            result = function(initial)
        if initial.requires_grad:
            result.square().sum().backward()

    for batch, gradient in itertools.product((1, 8), (False, True)):
        initial = initial_fields(settings, batch, bench.device).requires_grad_(gradient)
        label = case_label(settings, batch) + ", gradient" * gradient
        yield _cost(bench, label, partial(timed, run, initial), partial(timed, alone, initial), MODULE_COST)


def forcings(bench: Bench) -> Iterator[Row]:
    """Unsteady forcings against a steady one, and chosen steps against the cheapest fixed step that is as accurate."""
    for n, batch, steps in ((64, 1, 2000), (256, 4, 100)):
        settings = _settings(n)
        initial = initial_fields(settings, batch, bench.device)
        field = 0.1 * initial[0]
        dt = 0.32 / n

        def run(
            forcing: object, n: int = n, initial: Tensor = initial, end: float = steps * dt, dt: float = dt
        ) -> None:
            cfd.solve(cfd.NavierStokes2D(cfd.Grid((n, n), dealias="2/3"), 1e-2, 0.1, forcing), initial, [end], dt)

        cases = {
            "a function of time": (lambda time, field=field: torch.cos(time) * field, FUNCTION_COST),
            "`RandomRing`": (cfd.RandomRing(4, 0.1), BUILT_IN_COST),
            "`ConstantPower`": (cfd.ConstantPower(0.1), BUILT_IN_COST),
        }
        for name, (forcing, target) in cases.items():
            label = f"{name}, {case_label(settings, batch)}"
            yield _cost(bench, label, partial(run, forcing), partial(run, field), target)
    yield _chosen_steps(bench)


def _chosen_steps(bench: Bench) -> Row:
    end = 4.0
    settings = _settings()
    initial = initial_fields(settings, 1, bench.device)

    def run(dt: float | None, start: Tensor = initial) -> Tensor:
        flow = cfd.NavierStokes2D(cfd.Grid((64, 64), dealias="2/3"), 1e-2, 0.1, cfd.RandomRing(4, 0.1))
        return cfd.solve(flow, start, [end], dt)

    truth = run(5e-4, initial.double())
    allowed = relative_error(run(None).double(), truth).item()
    counts = itertools.count(160, 20)  # every fourth ends its steps on the forcing's knots, and so does best
    fewest = next(count for count in counts if relative_error(run(end / count).double(), truth).item() <= allowed)
    label = f"`RandomRing` with chosen steps, against dt = {end / fewest:.2g}, to an error of {allowed:.0e}"
    return _cost(bench, label, partial(run, None), partial(run, end / fewest), BUILT_IN_COST)


def _cost(bench: Bench, label: str, work: Callable[[], object], reference: Callable[[], object], target: float) -> Row:
    timers = {"work": bench.timer(work), "reference": bench.timer(reference)}
    for timer in timers.values():
        timer()  # warms up
    times = bench.race(timers)
    cost = times["work"] / times["reference"]
    return {"case": label, "seconds": times["work"], "reference, s": times["reference"], "cost": cost, "target": target}
