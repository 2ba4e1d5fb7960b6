import math
import subprocess
import sys
import warnings

import pytest
import torch
from helpers import error, needs_cuda, noise, parameter, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd.stepping.schedule import spans

GRID = cfd.Grid((24, 20))
FLOW = cfd.NavierStokes2D(GRID, 0.05, 0.1, cfd.Kolmogorov(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dt", [None, 0.05])
def test_shapes_types_and_the_initial_frame(dtype, dt):
    initial = smooth(GRID, 2, 3).to(dtype)
    result = cfd.solve(FLOW, initial, [1.0, 1.1, 1.5], dt, t0=1.0)
    assert (result.shape, result.dtype) == ((2, 3, 3, 24, 20), dtype)
    assert error(result[:, :, 0], initial) < 1e-6
    assert cfd.solve(FLOW, initial[:0], [1.0], dt).shape == (0, 3, 1, 24, 20)


def test_each_interval_is_split_evenly():
    initial = smooth(GRID)
    assert error(cfd.solve(FLOW, initial, [0.3], 0.13), cfd.solve(FLOW, initial, [0.1, 0.2, 0.3], 0.1)[-1:]) < 1e-15


@given(st.lists(st.sampled_from([0.1, 0.1, 0.25, 1 / 3]), min_size=1, max_size=30), st.floats(-50, 50))
def test_spans_land_on_every_time(intervals, start):
    times = start + torch.tensor(intervals, dtype=torch.float64).cumsum(0).numpy()
    landed = [span.start + span.interval * (i + 1) for span in spans(start, times) for i in range(span.count)]
    assert landed == pytest.approx(times.tolist(), abs=1e-12)


@given(st.lists(st.floats(0.1, 12), min_size=2, max_size=4))
def test_no_result_depends_on_its_batch(amplitudes):
    initial = smooth(GRID, len(amplitudes)) * torch.tensor(amplitudes)[:, None, None]
    times = [0.1, 0.2, 0.3, 1.0]
    together = cfd.solve(FLOW, initial, times)
    assert max(error(cfd.solve(FLOW, field, times), result) for field, result in zip(initial, together)) < 1e-13


@pytest.mark.parametrize("dt", [None, 0.05])
def test_parameters_and_forcing_may_differ_per_sample(dt):
    viscosities, sources, initial = torch.tensor([0.05, 0.1, 0.3]), smooth(GRID, 3, seed=1), smooth(GRID, 2, 3)
    together = cfd.solve(cfd.NavierStokes2D(GRID, viscosities, forcing=sources), initial, [1.0], dt)
    for i in range(3):
        alone = cfd.solve(cfd.NavierStokes2D(GRID, viscosities[i], forcing=sources[i]), initial[1, i], [1.0], dt)
        assert error(together[1, i], alone) < 1e-13


def test_the_step_follows_a_flow_that_speeds_up():
    flow, initial = cfd.NavierStokes2D(GRID, 0.3, forcing=cfd.Kolmogorov(2, 20.0)), 1e-2 * smooth(GRID)
    assert error(cfd.solve(flow, initial, [1.5]), cfd.solve(flow, initial, [1.5], 5e-4)) < 1e-5


@pytest.mark.parametrize("end", [2.0, 50.0])
def test_a_blow_up_names_sample_time_and_cfl_number(end):
    initial = smooth(GRID, 3) * torch.tensor([0.01, 100, 0.01])[:, None, None]
    with pytest.raises(cfd.BlowUpError, match=r"sample 1 .* time t = [12],.* CFL number of \d+"):
        cfd.solve(cfd.NavierStokes2D(GRID, 1e-3), initial, [end], 1.0)


def test_an_unresolved_flow_is_reported():
    with pytest.warns(cfd.ResolutionWarning, match="does not resolve"):
        cfd.solve(cfd.NavierStokes2D(GRID, 0.0), smooth(GRID), [20.0])
    with warnings.catch_warnings(action="error"):
        cfd.solve(FLOW, smooth(GRID), [1.0])
        cfd.solve(FLOW, noise(24, 20), [0.01])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"initial": torch.full((24, 20), math.nan)}, "NaN"),
        ({"initial": torch.zeros(20, 24)}, r"shape \(20, 24\)"),
        ({"initial": torch.zeros(24, 20, dtype=torch.long)}, "float32 or float64"),
        ({"times": [0.2, 0.1]}, "must increase"),
        ({"times": [-1.0]}, "before t0"),
        ({"times": []}, "one or more"),
        ({"dt": 0}, "positive"),
        ({"dt": 1e-300}, "steps"),
        ({"stepper": "rk9"}, "unknown stepper"),
        ({"equation": cfd.NavierStokes2D(GRID, torch.ones(3))}, "batch"),
        ({"equation": cfd.NavierStokes2D(GRID, 0.1, forcing=torch.ones(8, 8))}, "forcing has shape"),
        ({"equation": cfd.NavierStokes2D(GRID, 0.1, forcing=torch.full((24, 20), math.inf))}, "forcing holds NaN"),
        ({"equation": cfd.NavierStokes2D(GRID, 0.1, forcing=cfd.Kolmogorov(10))}, "wavenumber"),
        ({"initial": torch.zeros(1, 24, 20).expand(10**9, 24, 20)}, "memory"),
    ],
)
def test_bad_arguments_are_named(changes, cause):
    with pytest.raises(cfd.InputError, match=cause):
        cfd.solve(**{"equation": FLOW, "initial": smooth(GRID), "times": [0.1]} | changes)


def test_a_negative_viscosity_is_refused():
    with pytest.raises(cfd.InputError, match="viscosity must be finite and not negative"):
        cfd.NavierStokes2D(GRID, -1e-3)


def test_the_solver_loads_no_heavy_library_and_leaves_torch_alone():
    script = """
import sys, torch
state = torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist()
import torch_cfd as cfd
cfd.solve(cfd.NavierStokes2D(cfd.Grid((24, 20)), 0.1), torch.zeros(24, 20), [0.1])
assert state == (torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist())
heavy = ("matplotlib", "h5py", "pydantic", "sympy", "torch_cfd._support.command_line")
print([name for name in heavy if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@needs_cuda
@pytest.mark.parametrize("dt", [None, 0.01])
def test_cuda_agrees_with_the_cpu(dt):
    results = []
    for device in ("cpu", "cuda"):
        viscosity, initial = parameter(0.05), smooth(GRID, 3).to(device)
        flow = cfd.NavierStokes2D(GRID, viscosity, 0.1, cfd.Kolmogorov(2))
        with torch.no_grad():
            frames = cfd.solve(flow, initial, [0.5, 1.0], dt)
        assert frames.device.type == device
        results.append(
            (frames.cpu(), torch.autograd.grad(cfd.solve(flow, initial, [1.0], dt).square().sum(), viscosity)[0])
        )
    assert max(error(a, b) for a, b in zip(*results)) < 1e-10
