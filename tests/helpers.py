"""Small tools that several test files use."""

from pathlib import Path

import pytest
import torch

import torch_cfd as cfd

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

TINY_MODEL = {"in_steps": 4, "out_steps": 6, "width": 6, "modes": 4, "layers": 2, "latent_steps": 4}


def error(value, truth):
    """The relative L2 error over all dimensions."""
    value = torch.as_tensor(value).detach()
    truth = torch.as_tensor(truth).detach()
    return ((value - truth).norm() / truth.norm()).item()


def noise(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def smooth(grid, *leading, seed=0):
    """Random fields of RMS 1 whose spectrum falls quickly."""
    falloff = torch.exp(-sum(m**2 for m in grid.modes()) / 8)
    field = grid.to_physical(grid.to_spectral(noise(*leading, *grid.shape, seed=seed)) * falloff)
    return field / field.square().mean().sqrt()


def parameter(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def forced_flow(n=32, **changes):
    return cfd.NavierStokes2D(cfd.Grid((n, n), 1.0), **{"viscosity": 1e-3, "forcing": cfd.DiagonalWave()} | changes)


def flags(settings):
    return [text for name, value in settings.items() for text in ("--" + name.replace("_", "-"), str(value))]
