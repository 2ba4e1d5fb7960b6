import copy
import itertools

import pytest
import torch
from helpers import error, needs_cuda, noise, smooth

import fno
import torch_cfd as cfd
from fno.models import build, lean
from fno.models.layers import FourierLayer, SpectralConvolution

CONFIG = fno.ModelConfig(width=6, modes=5, layers=2)


@pytest.fixture(scope="module")
def model():
    model = build(CONFIG)
    with torch.no_grad():
        for seed, tensor in enumerate(model.output.parameters()):
            tensor += 0.1 * noise(*tensor.shape, seed=seed).float()
    return model


def history(shape=(32, 32), frames=10, channels=()):
    return smooth(cfd.Grid(shape), 2, frames, *channels).float()


def test_spectral_convolution_equals_its_definition():
    layer, latent = SpectralConvolution(3, (8, 9, 6), 2, 3).double(), noise(8, 9, 6, 2, 3)
    weights = torch.complex(layer.real, layer.imag).view(3, 5, 5, 3, 3)
    spectrum = torch.fft.fftn(latent, dim=(0, 1, 2))
    result = torch.zeros_like(spectrum)
    for kx, ky, kt in itertools.product(range(3), range(-2, 3), range(-2, 3)):
        result[kx, ky, kt] = (2 if kx else 1) * spectrum[kx, ky, kt] @ weights[kx, ky + 2, kt + 2]
    assert error(layer(latent), torch.fft.ifftn(result, dim=(0, 1, 2)).real) < 1e-6


@pytest.mark.parametrize(
    ("shape", "frames", "steps"), [((32, 32), 5, 1), ((64, 64), 10, 40), ((33, 48), 13, 41), ((8, 8), 1, 3)]
)
def test_any_grid_and_any_number_of_frames(model, shape, frames, steps):
    future = model(history(shape, frames), out_steps=steps)
    assert future.shape == (2, steps, *shape)
    assert future.isfinite().all()


def test_more_frames_or_a_finer_grid_sample_the_same_function(model):
    coarse = model(history(), out_steps=10)
    fine = model(cfd.Grid((96, 64)).resample(history()), out_steps=40)
    assert error(fine[:, 3::4, ::3, ::2], coarse) < 1e-5


def test_samples_do_not_depend_on_their_batch(model):
    assert error(model(history()[:1]), model(history())[:1]) < 1e-5


def test_casts_keep_the_output(model):
    expected = model(history())
    for cast in (copy.deepcopy(model).double(), copy.deepcopy(model).to(torch.float64), model):
        result = cast(history().double())
        assert result.dtype == torch.float64
        assert error(result, expected) < 1e-5


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["st-fno", "fno3d"])
def test_every_parameter_gets_a_finite_gradient(kind, autocast):
    model = build(CONFIG.but(model=kind, out_steps=8))
    with torch.autocast("cpu", enabled=autocast):
        loss = fno.SobolevLoss()(model(history()), history(frames=8))
    loss.backward()
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for tensor in model.parameters())


def test_a_flow_at_rest_gives_finite_output(model):
    assert model(torch.zeros(1, 10, 16, 16)).isfinite().all()


def test_velocity_output_is_divergence_free():
    grid = cfd.Grid((24, 32), (1.0, 2.0))
    model = build(CONFIG.but(channels=2, divergence_free=True, length=grid.length)).double()
    spectrum = grid.to_spectral(model(history(grid.shape, channels=[2]).double()))
    kx, ky = grid.wavenumbers()
    assert (kx * spectrum[:, :, 0] + ky * spectrum[:, :, 1]).abs().max() < 1e-14 * spectrum.abs().max() * kx.max()


def test_saving_and_loading(model, tmp_path):
    fno.save(model, tmp_path)
    assert torch.equal(fno.load(tmp_path)(history()), model(history()))
    with pytest.raises(cfd.InputError, match="already holds"):
        fno.save(model, tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(cfd.InputError, match="truncated"):
        fno.load(tmp_path)


def test_an_exported_model_gives_the_same_output(run, model_folder):
    run("fno export --resolution 24 32 --out-steps 9 --model", model_folder)
    frames = torch.cat([history((24, 32), 4)] * 2)[:3]
    assert error(torch.export.load("runs/model.pt2").module()(frames), fno.load(model_folder)(frames, 9)) < 1e-6


@pytest.mark.parametrize(
    ("frames", "steps"), [(torch.zeros(10, 8, 8), 4), (torch.zeros(1, 10, 2, 8, 8), 4), (torch.zeros(1, 10, 8, 8), 0)]
)
def test_bad_calls_are_refused(model, frames, steps):
    with pytest.raises(cfd.InputError):
        model(frames, steps)


@needs_cuda
def test_cuda_agrees_with_the_cpu(model):
    assert error(copy.deepcopy(model).cuda()(history().cuda()).cpu(), model(history())) < 1e-4


@pytest.mark.parametrize("standardised", [False, True])
def test_a_model_with_a_widened_last_layer_is_saved_and_loaded(standardised, tmp_path):
    model = build(CONFIG.but(standardised=standardised)).double()
    model.calibrate([(5 + 3 * history(channels=[1]), 5 + 3 * history(channels=[1]))])
    grid = cfd.Grid((32, 32))
    tuned = model.with_output(model.output.widened(grid.to_spectral(noise(7, 1, 32, 32)), grid))
    fno.save(tuned, tmp_path)
    assert torch.equal(fno.load(tmp_path)(history(), 7), tuned(history(), 7))
    assert error(tuned(history(), 7), model(history(), 7)) > 0.1


def test_the_lean_passes_give_autograd_s_first_and_second_derivatives(monkeypatch):
    layer = FourierLayer(3, (8, 8, 4), 2, 2).double()
    latent = noise(8, 8, 4, 2, 3).requires_grad_()
    inputs = [latent, *layer.parameters()]

    def derivatives():
        value = layer(layer(latent)).sin().sum()
        first = torch.autograd.grad(value, inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(value, latent, create_graph=True)
        return value, *first, *torch.autograd.grad(slope.square().sum(), inputs)

    plain = derivatives()
    monkeypatch.setattr(lean, "LEAST_BYTES", 0)
    assert lean.serves(latent)
    assert max(map(error, derivatives(), plain)) < 1e-13
