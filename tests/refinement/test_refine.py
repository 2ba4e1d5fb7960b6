import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import error, forced_flow, needs_cuda, noise, smooth

import finetune
import fno
import torch_cfd as cfd
from finetune.bridge import Bridge
from finetune.linearisation import corrections
from torch_cfd.diagnostics import relative_error
from torch_cfd.storage import Dataset


@pytest.fixture(scope="module")
def case(dataset, model_folder):
    """A trained model, two unseen histories, their equation, and their true futures."""
    with Dataset(dataset) as data:
        history, flow = torch.stack([data.read(row, 0, 4) for row in (18, 19)]), data.equation()
    return fno.load(model_folder), history, flow, cfd.solve(flow, history[:, -1], 0.2 * np.arange(1, 7), 0.002)


def perturbed(flow, truth, size, field=None):
    field = smooth(flow.grid, len(truth) - 1) if field is None else field
    return torch.cat([truth[:1], truth[1:] + size * truth.std() * field])


@pytest.mark.parametrize("norm", ["h-1", "l2"])
def test_only_the_last_layer_changes_and_its_forward_pass_is_the_result(case, norm, tmp_path):
    model, history, flow, truth = case
    original = copy.deepcopy(model.state_dict())
    results = finetune.refine(model, history, flow, norm=norm)
    assert all(torch.equal(tensor, original[name]) for name, tensor in model.state_dict().items())
    for index, result in enumerate(results):
        assert result.converged
        assert error(result.trajectory, truth[index]) < 1e-8 < 1e-3 < error(result.prediction, truth[index])
        tuned = result.model.state_dict()
        assert [name for name in original if not torch.equal(tuned[name], original[name].double())] == ["output.bias"]
        result.model.output.save(tmp_path / "layer.safetensors")
        fno.save(result.model, tmp_path, overwrite=True)
        rebuilt = copy.deepcopy(model).double().with_output(fno.SpectralOutput.load(tmp_path / "layer.safetensors"))
        for network in (result.model, rebuilt, fno.load(tmp_path)):
            assert error(network(history[index : index + 1])[0], result.trajectory) < 1e-14


def test_the_tuned_model_is_accurate_between_its_frames(case):
    model, history, flow, _ = case
    (result,) = finetune.refine(model, history[:1], flow, out_steps=30)
    assert (
        error(result.model(history[:1], 60)[0], cfd.solve(flow, history[0, -1], 0.02 * np.arange(1, 61), 0.002)) < 1e-3
    )


def test_reported_residuals_are_those_of_residual_norm(case):
    model, history, flow, _ = case
    (result,) = finetune.refine(model, history[:1], flow, iterations=1)
    for frames, reported in (
        (result.prediction, result.report.residuals[0]),
        (result.trajectory, result.report.residual_after),
    ):
        measured = finetune.residual_norm(
            flow, torch.cat([history[0, -1:], frames]), [0, *result.times], dt=result.report.dt
        )
        assert measured.item() == pytest.approx(reported, rel=1e-6)


def test_zero_iterations_return_the_prediction(case):
    model, history, flow, _ = case
    (result,) = finetune.refine(model, history[:1], flow, iterations=0)
    assert error(result.trajectory, copy.deepcopy(model).double()(history[:1])[0]) < 1e-14
    assert not result.converged


@pytest.mark.parametrize(("halfway", "order"), [(False, 2), (True, 3)])
def test_the_order_of_a_gauss_newton_step(forced, halfway, order):
    flow, truth, times = forced
    bridge = Bridge.of(flow, flow.to_state(truth[0]), times, "etdrk4")
    bridge.dt = bridge.tangent_dt = 0.05
    solution = bridge.march()

    def error_after_step(size):
        frames = flow.to_state(perturbed(flow, truth, size)[1:])
        (step,) = corrections(bridge, frames, bridge.defects(frames)[None], tail=0.0, halfway=halfway)
        return error(frames + step, solution)

    assert math.log2(error_after_step(0.04) / error_after_step(0.02)) == pytest.approx(order, abs=0.05)


def test_one_update_does_better_than_squaring_the_error(forced):
    flow, truth, times = forced
    frames = perturbed(flow, truth, 1e-2)
    (result,) = finetune.refine_frames(flow, frames, times, iterations=1, tolerance=1e-11)
    assert error(result.trajectory, truth[1:]) < 0.01 * error(frames[1:], truth[1:]) ** 2


def test_the_exact_solution_is_left_alone_and_noise_is_removed(forced):
    flow, truth, times = forced
    (exact,) = finetune.refine_frames(flow, truth, times)
    assert (exact.converged, len(exact.report.residuals)) == (True, 1)
    assert error(exact.trajectory, truth[1:]) < 1e-14
    (noisy,) = finetune.refine_frames(flow, perturbed(flow, truth, 0.01, noise(20, 32, 32)), times)
    assert noisy.report.residual_after < 1e-6 * noisy.report.residuals[0]
    assert error(noisy.trajectory, truth[1:]) < 1e-8


@pytest.mark.parametrize("start", ["frozen", "zero", "wrong mean"])
def test_converges_from_far_away(forced, start):
    flow, truth, times = forced
    future = {"frozen": truth[:1].expand(20, -1, -1), "zero": 0 * truth[1:], "wrong mean": truth[1:] + 0.1}[start]
    (result,) = finetune.refine_frames(flow, torch.cat([truth[:1], future]), times)
    assert result.converged
    assert error(result.trajectory, truth[1:]) < 1e-8


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
@pytest.mark.parametrize("norm", ["h-1", "l2"])
def test_gradient_optimisers_lower_the_residual_and_the_error(forced, optimizer, norm):
    flow, truth, times = forced
    (result,) = finetune.refine_frames(
        flow, perturbed(flow, truth, 0.01), times, optimizer=optimizer, norm=norm, iterations=60, tolerance=1e-6
    )
    assert result.report.residual_after < 0.1 * result.report.residuals[0]
    assert error(result.trajectory, truth[1:]) < 0.2 * error(result.prediction, truth[1:])


@pytest.mark.parametrize(("stepper", "tolerance"), [("etdrk4", 1e-4), ("etdrk4", 1e-10), ("rk2-cn", 1e-6)])
def test_the_tolerance_is_met_and_the_estimate_sees_the_time_error(forced, stepper, tolerance):
    flow, truth, times = forced
    truth = cfd.solve(flow, truth[0], times, 0.001, t0=times[0])
    (result,) = finetune.refine_frames(flow, perturbed(flow, truth, 0.02), times, stepper=stepper, tolerance=tolerance)
    errors = relative_error(result.trajectory, truth[1:])
    assert result.converged
    assert errors.max() < 1.1 * tolerance
    assert result.report.estimate_after[-1].item() == pytest.approx(errors[-1].item(), rel=0.3)


@pytest.mark.parametrize("size", [1e-6, 1e-2, 0.7])
def test_the_estimate_needs_no_truth_and_no_tuning(forced, size):
    flow, truth, times = forced
    frames = perturbed(flow, truth, size)
    assert error(finetune.estimate_error(flow, frames[None], times)[0], relative_error(frames[1:], truth[1:])) < 0.1


@pytest.mark.parametrize(
    "flow",
    [
        cfd.NavierStokes2D(cfd.Grid((24, 18), dealias="2/3"), 0.1, 0.2, cfd.RandomRing(2, 0.1, 0.3)),
        cfd.NavierStokesVelocity(cfd.Grid((16, 16)), 0.1, forcing=cfd.Kolmogorov(2), diffusivities=[0.1]),
        cfd.KuramotoSivashinsky(cfd.Grid((32,), 22.0)),
    ],
)
def test_other_equations(flow):
    times = [0.5, 0.6, 0.7, 0.8]
    truth = cfd.solve(flow, smooth(flow.grid, *flow.field_shape[: -flow.grid.ndim]), times, 0.001)
    frames = torch.cat([truth[:2], truth[2:] + 0.01 * noise(*truth[2:].shape)])
    (result,) = finetune.refine_frames(flow, frames, times, known=2)
    assert result.converged
    assert error(result.trajectory, truth[2:]) < 1e-8


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"flow": forced_flow(viscosity=2e-3)}, "viscosity is stated as 0.002, and the frames fit 0.001"),
        ({"flow": forced_flow(viscosity=1.01e-3)}, "viscosity is stated as 0.00101"),
        ({"flow": forced_flow(drag=0.05)}, "drag is stated as 0.05"),
        (
            {"flow": forced_flow(forcing=cfd.DiagonalWave(1, 0.2))},
            "forcing factor is stated as 1, and the frames fit 0.5",
        ),
        ({"flow": forced_flow(forcing=cfd.Kolmogorov(2, 0.01))}, "forcing"),
        ({"times": 0.4 * np.arange(21)}, "spacing is stated as 0.4, and the frames fit 0.2"),
        ({"swap": True}, "swapped"),
    ],
)
def test_frames_of_another_problem_are_flagged_before_tuning(forced, changes, cause):
    arguments = dict(zip(("flow", "frames", "times"), forced)) | changes
    if arguments.pop("swap", False):
        arguments["frames"] = arguments["frames"].mT
    with pytest.raises(cfd.InputError, match=cause):
        finetune.refine_frames(**arguments, known=3)


@needs_cuda
def test_on_cuda(case):
    model, history, flow, truth = case
    (result,) = finetune.refine(copy.deepcopy(model).cuda(), history[:1].cuda(), flow)
    assert error(result.trajectory.cpu(), truth[0]) < 1e-8


@pytest.mark.parametrize(("size", "is_measured"), [(1e-2, False), (1e-8, True)])
def test_an_estimate_measures_the_steps_error_only_where_that_matters(forced, size, is_measured):
    flow, truth, times = forced
    frames = perturbed(flow, truth, size)
    with mock.patch.object(Bridge, "step_errors", autospec=True, side_effect=Bridge.step_errors) as step_errors:
        estimate = finetune.estimate_error(flow, frames, times, tolerance=1e-6, sampling="exact")
    assert step_errors.called == is_measured
    assert error(estimate, relative_error(frames[1:], truth[1:])) < (0.01 if size > 1e-6 else 0.3)
