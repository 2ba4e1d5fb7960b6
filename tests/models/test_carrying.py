import copy
import math

import pytest
import torch
from helpers import error, needs_cuda, noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import finetune
import fno
import torch_cfd as cfd
from data_gen import generate
from fno.data.splits import split
from fno.data.windows import TrainingWindows
from fno.models import Wrapped, build
from fno.models.damping import Damping
from fno.models.layers import ModeMixer
from fno.models.warping import Arrival, Warp
from fno.training.soap import Soap
from torch_cfd.storage import Dataset

SIZES = {"width": 6, "layers": 2, "modes": 3, "latent_grid": 8}
CONFIG = fno.ModelConfig(carry=True, out_steps=6, carry_step=2, shape=(16, 16), **SIZES)
QUICK = {"in_steps": 2, "out_steps": 4, "epochs": 2, **SIZES}


def perturbed(config):
    model = build(config)
    with torch.no_grad():
        model.displacement_size.fill_(0.05)
        model.added_size.fill_(0.1)
        for seed, tensor in enumerate(model.parameters()):
            tensor += 0.05 * noise(*tensor.shape, seed=seed).float()
    return model


@pytest.fixture(scope="module")
def model():
    return perturbed(CONFIG)


def history(shape=(16, 16), frames=3, channels=()):
    return smooth(cfd.Grid(shape), 2, frames, *channels).float()


def waves(grid, displacement):
    """A field with one wave along each axis, at the points x − displacement."""
    points = [x - along for x, along in zip(grid.coordinates(), displacement)]
    return math.prod(torch.sin(x + axis) for axis, x in enumerate(points)).expand(grid.shape)


def warp_error(shape):
    grid = cfd.Grid(shape)
    displacement = torch.stack([(7 + axis) * waves(grid, [axis] * grid.ndim) for axis in range(grid.ndim)])
    warp = Warp(grid, displacement)
    spectra = grid.to_spectral(waves(grid, [0] * grid.ndim))
    moved = warp(spectra[None, None], displacement[None] * warp.sizes / (2 * math.pi))
    return error(moved[0, 0], waves(grid, displacement))


@pytest.mark.parametrize("shape", [(64,), (16, 21), (12, 16, 10)])
def test_the_warp_is_of_third_order(shape):
    coarse = warp_error(shape)
    assert coarse < 5e-3
    assert warp_error([2 * points for points in shape]) < coarse / 6


@given(st.integers(-40, 40), st.integers(-40, 40))
def test_the_warp_is_exact_for_whole_cells(first, second):
    grid = cfd.Grid((9, 7))
    field = noise(1, 2, 9, 7)
    cells = torch.tensor([first, second]).double().view(1, 2, 1, 1).expand(1, 2, 9, 7)
    assert error(Warp(grid, field)(grid.to_spectral(field), cells), field.roll((first, second), (2, 3))) < 1e-12


def test_retracing_finds_where_a_particle_came_from():
    grid = cfd.Grid((64,), 1.0)
    (x,) = grid.coordinates()
    arrival = Arrival(grid, 8, x)(grid.to_spectral(0.03 * torch.sin(2 * math.pi * x))[None, None])
    found = grid.to_physical(arrival)[0, 0]
    assert error(found, 0.03 * torch.sin(2 * math.pi * (x - found))) < 1e-5


@pytest.mark.parametrize("shape", [(9,), (8, 7)])
def test_the_identity_on_each_mode_is_a_low_pass_filter(shape):
    mixer = ModeMixer(shape, [2] * len(shape)).double()
    real = torch.eye(3).double().expand(math.prod(mixer.counts), 3, 3)
    fields = noise(2, 3, *shape)
    result = mixer.mixed(fields.movedim((0, 1), (-2, -1)).contiguous(), real, 0 * real).movedim((-2, -1), (0, 1))
    assert error(result, cfd.Grid(shape).resample(cfd.Grid([5] * len(shape)).resample(fields))) < 1e-6


def test_damping_extends_polynomials_to_any_grid_and_leaves_the_rest():
    grid = cfd.Grid((16, 12), (1.0, 2.0))
    squared = grid.wavenumber_squared()
    damping = Damping(2, grid).double()
    damping.fit(torch.stack([0.1 + 1e-9 * squared**3, squared.sqrt()]), squared[None])
    fine = grid.resized((48, 64))
    rates = damping(fine, torch.tensor([0.01]).double())[0]
    squared = fine.wavenumber_squared()
    assert error(rates, torch.stack([0.1 + 1e-9 * squared**3, 0 * squared]) + 0.01 * squared) < 1e-8


@pytest.mark.parametrize(("shape", "frames", "steps"), [((16, 16), 1, 1), ((33, 48), 13, 41), ((8, 8), 2, 3)])
def test_any_grid_and_any_number_of_frames(model, shape, frames, steps):
    future = model(history(shape, frames), out_steps=steps)
    assert future.shape == (2, steps, *shape)
    assert future.isfinite().all()


@pytest.mark.parametrize(("step", "out_steps"), [(2, 6), (0.5, 3), (4, 6)])
def test_more_frames_or_a_finer_grid_sample_the_same_function(step, out_steps):
    model = perturbed(CONFIG.but(carry_step=step, out_steps=out_steps, shape=(32, 32)))
    coarse = model(history((32, 32)), out_steps=3)
    assert error(model(history((32, 32)), out_steps=21)[:, 6::7], coarse) < 1e-5
    fine = model(cfd.Grid((96, 64)).resample(history((32, 32))), out_steps=3)
    assert error(cfd.Grid((32, 32)).resample(fine), coarse) < 0.01


@pytest.mark.parametrize("step", [2, 0.5])
def test_training_sees_the_start_of_the_forecast(step):
    model = perturbed(CONFIG.but(carry_step=step, points=True))
    model.output = fno.SpectralOutput.silent(1, model.latent_grid)
    stride = model.config.stride
    leading = model.leading_frames(history()[:, :, None], 4)
    assert error(leading[:, :, 0], model(history())[:, stride - 1 : 4 : stride]) < 1e-6


def test_shifts_commute_with_the_forecast():
    model = perturbed(CONFIG)
    torch.nn.init.zeros_(model.output.bias)
    assert error(model(history().roll(8, 3)), model(history()).roll(8, 3)) < 1e-4


def test_a_widened_bias_adds_its_change_times_the_scale(model):
    model = copy.deepcopy(model).double()
    grid = cfd.Grid((40, 40), CONFIG.length)
    encoded = model.encode(history((40, 40))[:1, :, None].double(), grid)
    change = grid.to_spectral(noise(5, 1, 40, 40))
    tuned = model.with_output(model.output.widened(change, grid))
    assert error(tuned.decode(encoded, grid, 5) - model.decode(encoded, grid, 5), encoded.scale * change) < 1e-12


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shape", [(16,), (8, 12), (8, 8, 8)])
def test_every_parameter_gets_a_finite_gradient(shape, autocast):
    model = perturbed(CONFIG.but(shape=shape, length=(1.0,) * len(shape), channels=2, out_steps=2))
    with torch.autocast("cpu", enabled=autocast):
        loss = model(history(shape, channels=[2])).square().mean()
    loss.backward()
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for tensor in model.parameters())


def test_velocity_stays_divergence_free_and_rest_stays_finite():
    model = perturbed(CONFIG.but(channels=2, divergence_free=True)).double()
    grid = cfd.Grid((16, 16), CONFIG.length)
    spectrum = grid.to_spectral(model(history(channels=[2]).double()))
    kx, ky = grid.wavenumbers()
    assert (kx * spectrum[:, :, 0] + ky * spectrum[:, :, 1]).abs().max() < 1e-12
    assert model(torch.zeros(1, 1, 2, 16, 16).double()).isfinite().all()


def test_an_exported_model_takes_the_viscosity_and_any_batch(tmp_path):
    model = perturbed(CONFIG.but(viscosities=(0.01, 0.1), points=True, out_steps=2, in_steps=3, layers=1, retrace=1))
    fno.save(model, tmp_path)
    program = fno.export(fno.load(tmp_path), (12, 20), out_steps=3).module()
    frames = torch.cat([history((12, 20))] * 2)[:3]
    viscosities = torch.tensor([0.02, 0.03, 0.08])
    assert error(program(frames, viscosities), model.given(viscosities)(frames, 3)) < 1e-5
    for wrong in (viscosities[:2], -1.0):
        with pytest.raises(cfd.InputError, match="viscosit"):
            model.given(wrong)(frames)


@pytest.mark.filterwarnings("error:the model runs at")
def test_each_sample_decays_at_its_own_viscosity(tmp_path):
    data = generate("taylor-green", 4, tmp_path / "data.h5", resolution=16, grid=16, viscosity_max=0.1, frames=6)
    model = fno.train(data, tmp_path / "model", **QUICK).model
    assert fno.evaluate(model, data)["error"] < 1e-6
    with Dataset(data) as dataset:
        frames = dataset.read(3)
        assert error(model.given(dataset.viscosities([3]))(frames[None, :2])[0], frames[2:]) < 1e-6
        (refined,) = finetune.refine(model, frames[None, :2], dataset.equation(3))
    assert error(refined.trajectory, frames[2:]) < 1e-5
    with pytest.warns(match="model.given"):
        assert error(model(frames[None, :2])[0], frames[2:]) > 2e-2
    wrapped = Wrapped(model.config, model)  # as when it is trained further
    assert error(wrapped.given(0.05)(frames[None, :2]), model.given(0.05)(frames[None, :2])) < 1e-5


def test_it_learns_turbulence_keeps_the_mean_and_resumes_exactly(dataset, tmp_path):
    settings = QUICK | {"windows": 12, "width": 8}
    model = fno.train(dataset, tmp_path / "whole", **settings).model
    assert isinstance(model, fno.CarryingSTFNO)
    scores = fno.evaluate(model, dataset)
    assert scores["error"] < scores["persistence_error"] / 4
    with Dataset(dataset) as data:
        assert model(data.read(19, 0, 2)[None]).mean((2, 3)).abs().max() < 1e-7

    settings = QUICK | {"noise": 0.1}
    whole = fno.train(dataset, tmp_path / "short", **settings).model
    fno.train(dataset, tmp_path / "paused", stop_after=1, **settings)
    resumed = fno.train(dataset, tmp_path / "paused", **settings).model
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(resumed.parameters(), whole.parameters()))


def test_it_learns_shocks_in_one_dimension(tmp_path):
    data = generate("burgers", 12, tmp_path / "data.h5", resolution=128, grid=128, viscosity=0.05, frames=12)
    model = fno.train(data, tmp_path / "model", model="st-fno", in_steps=1, out_steps=4, epochs=5).model
    scores = fno.evaluate(model, data)
    assert scores["error"] < scores["persistence_error"] / 5


def test_training_noise_is_white_bounded_and_spares_the_labels(dataset):
    settings = fno.Training(in_steps=2, out_steps=2)
    with Dataset(dataset) as data:
        spans = split(data, window=4).training
        clean, noisy = (next(iter(TrainingWindows(data, spans, settings.but(noise=size)))) for size in (0, 0.1))
    assert torch.equal(clean[1], noisy[1])
    assert 0.01 < error(noisy[0], clean[0]) <= 0.1
    added = noisy[0] - clean[0]
    assert (added * added.roll(1, -1)).mean().abs() < 0.05 * added.square().mean()  # it is white


def test_soap_solves_a_problem_whose_bad_directions_are_not_its_axes():
    turn = torch.linalg.qr(noise(8, 8)).Q
    matrix = turn * torch.logspace(0, -1.5, 8) @ turn.T
    remaining = []
    for kind in (torch.optim.Adam, Soap):
        weight = noise(8, 200, seed=1).requires_grad_()
        optimizer = kind([weight], 0.05, (0.9, 0.99))
        for _ in range(200):
            optimizer.zero_grad()
            (matrix @ weight).square().sum().backward()
            optimizer.step()
        remaining.append(weight.norm().item())
    assert remaining[1] < remaining[0] / 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--carry --latent-steps 4", "would do nothing"),
        ("--no-carry --unroll 2", "would do nothing"),
        ("--model unet --carry", "no setting carry"),
        ("--carry-step 0.4", "n or 1/n"),
        ("--carry-step 8 --out-steps 4", "longer than"),
        ("--unroll 2 --rollout 2", "needs all of it"),
    ],
)
def test_settings_that_do_not_fit_are_refused(run, dataset, flags, message):
    assert message in run(f"fno train {flags}", dataset, status=1)


@needs_cuda
def test_cuda_agrees_with_the_cpu(model):
    assert error(copy.deepcopy(model).cuda()(history().cuda()).cpu(), model(history())) < 1e-4
