import math

import pytest
import torch
from helpers import error, noise
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd

shapes = st.lists(st.integers(4, 20), min_size=1, max_size=3)
rules = st.sampled_from(["3/2", "2/3"])


@given(shapes, rules)
def test_transforms_invert_and_keep_the_mean_square(shape, dealias):
    grid = cfd.Grid(shape, dealias=dealias)
    spectrum = grid.to_spectral(noise(2, *shape))
    field = grid.to_physical(spectrum)
    assert error(grid.to_spectral(field), spectrum) < 1e-14
    assert error(grid.mean_square(spectrum), field.square().mean(grid.axes)) < 1e-14


@given(shapes, st.integers(0, 9))
def test_refining_and_coarsening_again_changes_nothing(shape, extra):
    grid = cfd.Grid(shape)
    field = grid.to_physical(grid.to_spectral(noise(*shape)))
    assert error(grid.resample(cfd.Grid([n + extra for n in shape]).resample(field)), field) < 1e-14


@pytest.mark.parametrize(("dealias", "modes"), [("3/2", (7, 8)), ("2/3", (4, 5))])
def test_retained_modes(dealias, modes):
    assert cfd.Grid((15, 18), dealias=dealias).max_modes == modes


def test_resampling_is_exact_on_odd_sizes():
    coarse, fine = (torch.cos(2 * math.pi * 7 * cfd.Grid((n,), 1.0).coordinates()[0]) for n in (15, 30))
    assert error(cfd.Grid((30,), 1.0).resample(coarse), fine) < 1e-12


def test_shift_moves_samples_to_the_origin():
    grid = cfd.Grid((12, 16))
    x, y = grid.coordinates()
    sampled = torch.sin(x + 0.375 * 2 * math.pi / 12) * torch.cos(2 * (y - 3.5 * 2 * math.pi / 16))
    assert error(grid.shifted(sampled, (0.375, -3.5)), x.sin() * torch.cos(2 * y)) < 1e-13


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((64,), "shape"),
        (((8, 2),), "at least 4"),
        (((8, 8.5),), "whole number"),
        (((8, 8), -1), "length"),
        (((8, 8), (1, 2, 3)), "length"),
        (((8, 8), 1, "1/2"), "dealias"),
        (((10**6, 10**6),), "memory"),
    ],
)
def test_bad_grids_are_refused(arguments, cause):
    with pytest.raises(cfd.InputError, match=cause):
        cfd.Grid(*arguments)
