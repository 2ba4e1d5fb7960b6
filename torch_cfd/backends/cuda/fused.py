"""One step as two complex transforms and two kernels a stage, where plain torch makes some thirty passes."""

import importlib
import logging
import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torch_cfd.backends.cuda.plan import row_plans, term_plan
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.equations.wiring import Wiring
from torch_cfd.forcings.forms import Feedback
from torch_cfd.spectra import mode_numbers, smooth_size
from torch_cfd.stepping.tableau import Tableau

logger = logging.getLogger(__name__)

MOST_NUMBERS = 2**31
"""The kernels count within one sample in 32 bits."""


def fuses(term: PolynomialTerm, device: torch.device) -> bool:
    """Whether a `FusedStep` can take this `term` on this `device`."""
    wiring = term.wiring
    fits = max(wiring.fields**2, 3) * math.prod(term.points) < MOST_NUMBERS
    return bool(wiring.factors and wiring.products) and fits and _triton_works(device)


class FusedStep:
    """Steps of one polynomial term.

    Args:
        term: One that `fuses` allows.
        wiring: Its own, or its adjoint.
        like: A state with the type and device to serve.
    """

    def __init__(self, term: PolynomialTerm, wiring: Wiring, like: Tensor) -> None:
        real = like.dtype.to_real()
        grid = term.grid
        self._points = tuple(smooth_size(size) for size in term.points)
        self._plan = term_plan(wiring, torch.finfo(real).tiny)
        symbols = [symbol.to(like.device, real).expand(grid.spectral_shape) for symbol in term.symbols]
        self._symbols = torch.stack(symbols)
        self._places = torch.from_numpy(_places(grid.max_modes, self._points)).to(like.device)
        # Neither transform is scaled, and parting a pair of products doubles both.
        scale = 1 / (2 * math.prod(self._points))
        coefficients = np.array([scale * monomial.coefficient for monomial in wiring.monomials])
        self._coefficients = torch.from_numpy(coefficients).to(like.device, real)

    def __call__(
        self,
        tableau: Tableau,
        state: Tensor,
        forcing: Tensor | None = None,
        feedback: Feedback | None = None,
        record: Tensor | None = None,
        base: Tensor | None = None,
    ) -> None:
        """Take a step in place. All tensors are contiguous.

        Args:
            tableau: The stepper's table.
            state: (sample, field, *modes).
            forcing: (sample or 1, 1, stage or 1, field, *modes), for the first fields.
            feedback: Another part of N.
            record: Receives each stage's input, (stage, sample, field, *modes).
            base: For an adjoint, the `record` of the step that it goes back through.
        """
        weights = tableau.weights
        stages = tableau.stages
        rows = row_plans(tableau.pattern, self._plan.fields, weights.shape[2], tableau.coupled, weights.is_complex())
        columns = state.new_empty((stages, *state.shape))
        if record is None and feedback is not None:
            record = torch.empty_like(columns)
        factors = state.new_zeros((len(state), len(self._plan.gather), *self._points))  # the padding stays zero
        modes = self._symbols[0].numel()
        sizes = (modes, math.prod(self._points), state.numel(), weights[0].numel(), _sample_stride(weights[0]))

        def combine(row: int, given: Tensor, source: Tensor | None) -> None:
            outputs: tuple[Tensor | None, ...] = (state, None, None)
            if row < stages:
                outputs = (None if record is None else record[row], None if base is None else base[-1 - row], factors)
            arrays = (given, source, weights, columns, *outputs, self._symbols, self._places)
            plans = (self._plan, rows[row], 0 if source is None else source.shape[1])
            _launch("combine", len(state), modes, arrays, *sizes, _sample_stride(source), *plans)

        combine(0, state, None)
        for stage in range(stages):
            source = None if forcing is None else forcing[:, 0, stage % forcing.shape[2]]
            if feedback is not None and record is not None:
                fed = feedback.source(record[stage].flatten(1)).view_as(state)
                source = fed if source is None else fed + source
            combine(stage + 1, self._products(factors), source)

    def _products(self, factors: Tensor) -> Tensor:
        """From the spectra of the paired factors to those of the paired products."""
        axes = tuple(range(2, factors.ndim))
        values = torch.fft.ifftn(factors, dim=axes, norm="forward").contiguous()
        products = values.new_empty((len(values), len(self._plan.monomials), *self._points))
        points = math.prod(self._points)
        _launch("multiply", len(values), points, (values, products, self._coefficients), points, self._plan)
        spectra: Tensor = torch.fft.fftn(products, dim=axes)
        return spectra.contiguous()


def _places(max_modes: tuple[int, ...], points: tuple[int, ...]) -> np.ndarray:
    """For each stored mode: its place among the `points`, that of its opposite, and where that is stored, or −1."""
    modes = [numbers.astype(int) for numbers in mode_numbers(max_modes)]
    opposites = [-numbers for numbers in modes]
    stored_shape = [numbers.size for numbers in modes]
    place = np.ravel_multi_index(modes, points, mode="wrap")
    opposite = np.ravel_multi_index(opposites, points, mode="wrap")
    twin = np.where(modes[-1] == 0, np.ravel_multi_index(opposites, stored_shape, mode="wrap"), -1)
    return np.stack([place, opposite, twin], dtype=np.int32, casting="same_kind")


def _sample_stride(array: Tensor | None) -> int:
    return 0 if array is None or len(array) == 1 else array.stride(0)


def _launch(name: str, samples: int, items: int, arrays: Sequence[Tensor | None], *others: object) -> None:
    """Run a kernel with a thread for each of the `items` of each sample. The `others` are sizes and plans."""
    kernels = _kernels()
    blocks = math.ceil(items / kernels.BLOCK.value)
    reals = [torch.view_as_real(array) if array is not None and array.is_complex() else array for array in arrays]
    numbers = [kernels.constant(other) if isinstance(other, tuple) else other for other in others]
    getattr(kernels, name)[samples * blocks,](*reals, blocks, *numbers, enable_fp_fusion=True)


def _kernels() -> ModuleType:
    return importlib.import_module("torch_cfd.backends.cuda.kernels")


@cache
def _triton_works(device: torch.device) -> bool:
    """torch brings Triton along on Linux only, and Triton needs a C compiler and a GPU that it knows."""
    try:
        with torch.cuda.device(device):
            _kernels().probe[1,](torch.zeros(1, dtype=torch.int32, device=device), enable_fp_fusion=True)
    except Exception as error:  # each missing part raises another kind
        logger.warning("the solver's steps on %s are not fused, and so are slower. Triton said: %s", device, error)
        return False
    return True
