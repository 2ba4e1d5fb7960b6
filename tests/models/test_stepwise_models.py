import math

import pytest
import torch
from helpers import error, noise, smooth

import fno
import torch_cfd as cfd
from fno.models import CViT, build
from fno.models.convolutional import Convolution
from torch_cfd import operators

SHAPES = [(12,), (8, 12), (4, 8, 4)]


def config(kind, shape, **changes):
    sizes = {"in_steps": 1, "out_steps": 1, "width": 4, "layers": 2, "channels": 2}
    return fno.ModelConfig(model=kind, shape=shape, length=[1.0] * len(shape), **sizes | changes)


def stirred(config):
    """A model whose last layer is no longer zero."""
    model = build(config).double()
    with torch.no_grad():
        for seed, tensor in enumerate(model.parameters()):
            tensor += 0.02 * noise(*tensor.shape, seed=seed)
    return model


@pytest.mark.parametrize("shape", SHAPES)
def test_periodic_convolution_equals_torchs_own(shape):
    ours, fields = Convolution(config("dcnn", shape), 2, 3, dilation=2).double(), noise(2, 2, *shape).requires_grad_()
    theirs = type(ours.stencil)(2, 3, 3, padding=2, dilation=2, padding_mode="circular").double()
    theirs.load_state_dict(ours.stencil.state_dict())
    assert error(ours(fields), theirs(fields)) < 1e-14
    assert torch.autograd.gradcheck(ours, fields, fast_mode=True)


@pytest.mark.parametrize("shape", [*SHAPES, (9, 7)])
@pytest.mark.parametrize("kind", ["dcnn", "unet", "cvit", "lstm", "node"])
def test_models_start_as_persistence_and_every_parameter_learns(kind, shape, tmp_path):
    history, model = smooth(cfd.Grid(shape), 3, 2, 2), stirred(config(kind, shape, in_steps=1 if kind == "node" else 2))
    assert error(build(model.config)(history), history[:, -1:]) < 1e-14
    model(history).square().sum().backward()
    assert all(tensor.grad.any() for tensor in model.parameters())
    fno.save(model, tmp_path)
    assert torch.equal(fno.load(tmp_path)(history), model(history))


@pytest.mark.parametrize("kind", ["dcnn", "unet", "lstm"])
def test_an_exported_model_gives_the_same_output(kind):
    model, history = stirred(config(kind, (8, 12))).float(), noise(3, 1, 2, 8, 12).float()
    assert error(fno.export(model, (8, 12)).module()(history), model(history)) < 1e-6


@pytest.mark.parametrize("kind", ["dcnn", "unet"])
def test_only_periodic_models_commute_with_shifts(kind):
    history = noise(1, 1, 2, 16, 20)
    for periodic in (True, False):
        model = stirred(config(kind, (16, 20), periodic=periodic))
        assert (error(model(history.roll(6, -1)), model(history).roll(6, -1)) < 1e-12) == periodic


def test_the_neural_ode_takes_midpoint_steps():
    model, history = build(config("node", (8,))).double(), smooth(cfd.Grid((8,)), 2, 1, 2)
    model.network = torch.nn.Identity()
    assert error(model(history), 2.5 * history) < 1e-14
    assert error(model(history, out_steps=4)[:, -1:], model(history)) < 1e-14
    with pytest.raises(cfd.InputError, match="cannot trace"):
        fno.export(model, (8,))


def test_each_shell_is_damped_by_its_correlation():
    model, (x,) = build(config("dcnn", (16,), channels=1)), cfd.Grid((16,)).coordinates()
    history, future = (torch.cos(x - t) + torch.cos(5 * (x - t)) for t in (0, 0.4))
    model.calibrate([(history.view(1, 1, 1, 16), future.view(1, 1, 1, 16))])
    assert error(model(history.view(1, 1, 16))[0, 0], math.cos(0.4) * x.cos()) < 1e-6


def test_a_velocity_stays_divergence_free_in_three_dimensions():
    model = stirred(config("unet", (8, 6, 4), channels=4, divergence_free=True))
    gradient = operators.gradient(cfd.Grid((8, 6, 4), 1.0), model(noise(1, 1, 4, 8, 6, 4))[:, :, :3])
    assert gradient.diagonal(0, -2, -1).sum(-1).abs().max() < 1e-13 * gradient.abs().max()


def test_other_grids_and_frame_counts_are_refused():
    model = build(config("dcnn", (8, 12)))
    with pytest.raises(cfd.InputError, match="on the grid"):
        model(noise(1, 1, 2, 12, 8))
    with pytest.raises(cfd.InputError, match="roll it out"):
        model(noise(1, 1, 2, 8, 12), out_steps=5)


def test_a_cvit_of_width_512_and_11_layers_has_the_published_37_million_weights():
    with torch.device("meta"):
        model = CViT(config("cvit", (200, 400), width=512, layers=11, periodic=False))
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(37e6, rel=0.02)


def test_a_cvit_learns_a_local_change_in_a_short_training():
    torch.manual_seed(0)
    model = CViT(config("cvit", (28, 36), width=16, layers=1, channels=1, periodic=False))
    fields = torch.nn.functional.interpolate(noise(101, 1, 3, 3).float(), (28, 36), mode="bicubic")[:, None, None]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for field in fields[1:]:
        optimizer.zero_grad()
        (model.change(field, 1) - field).square().mean().backward()
        optimizer.step()
    assert error(model.change(fields[0], 1), fields[0]) < 0.5
