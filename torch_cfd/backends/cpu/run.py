"""A run of time steps in the kernel: packing its arrays, and finding the kernel that fits them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torch_cfd.backends.cpu.launch import Kernel
from torch_cfd.backends.cpu.layout import Layout, fastest_layout
from torch_cfd.backends.cpu.spec import KernelSpec
from torch_cfd.equations.terms import PolynomialTerm
from torch_cfd.forcings.forms import Blend, Feedback
from torch_cfd.stepping.drive import Drive
from torch_cfd.stepping.tableau import Tableau, mirrored

_kernels: WeakKeyDictionary[PolynomialTerm, dict[tuple, Kernel]] = WeakKeyDictionary()
"""Each term's kernels. Hashing a whole `KernelSpec` would take longer than a small step."""


class Extras(NamedTuple):
    """What a kernel does beyond the steps of its term. These are the last attributes of its `KernelSpec`."""

    forced_fields: int = 0
    blended_fields: int = 0
    blend_terms: int = 0
    feedback: bool = False
    sensitive: bool = False


NO_EXTRAS = Extras()


@dataclass
class Run:
    """`steps` of `tableau` with `term` as N, with a frame `every` so many, on real numbers of `itemsize` bytes."""

    term: PolynomialTerm
    tableau: Tableau
    steps: int
    every: int
    itemsize: int
    layout: Layout = field(init=False)

    def __post_init__(self) -> None:
        term = self.term
        exact = term.wiring.has_magnitudes or not term.padded
        self.layout = fastest_layout(term.grid.max_modes, self.itemsize, term.points, exact)

    def forward(self, state: Tensor, drive: Drive, **tapes: Tensor | None) -> Tensor:
        """The frames (sample, frame, field, *modes) from `state`. The `tapes` are among the `STRIDED_ARRAYS`."""
        kernel, arrays = self._forward_call(state, drive, tapes)
        return kernel(state, self.steps, self.every, arrays)

    def in_place(self, like: Tensor, drive: Drive) -> Callable[[Tensor], None]:
        """`forward` to one frame, for a loop: a function that advances a contiguous state `like` this one."""
        kernel, arrays = self._forward_call(like, drive, {})
        call = kernel.prepared(len(like), self.steps, self.steps, arrays)

        def advance(state: Tensor, _kept_alive: object = (kernel, arrays)) -> None:
            call(state, state)

        return advance

    def backward(self, cotangent: Tensor, **tapes: Tensor | None) -> Tensor:
        """The adjoint run from `cotangent` (sample, field, *modes) in the L² product, with a `base` in its `tapes`."""
        extras = Extras(sensitive=tapes.get("sums") is not None)
        arrays = {"weights": self._adjoint_weights(), **tapes}
        return self.kernel(True, extras)(cotangent, self.steps, self.steps, arrays).squeeze(1)

    def weights(self) -> Tensor:
        """The weights, packed once, as (sample, 1, weight, entry, column, lead, part, lane)."""
        tableau = self.tableau
        packed = tableau.packed.get(self.layout.lanes)
        return self._packed(tableau.packed, tableau.weights.transpose(0, 1)[:, None]) if packed is None else packed

    def packed_table(self) -> Tableau:
        """The table with its packed weights alone, for runs like this one. NaN stands in for the others."""
        weights = self.tableau.weights
        absent = weights.new_full((), math.nan).expand(weights.shape)
        return replace(self.tableau, weights=absent, packed={self.layout.lanes: self.weights()})

    def tape(self, state: Tensor, steps: int, stages: int) -> Tensor:
        """Room for a packed `state` at each of so many `steps` and `stages`."""
        layout = self.layout
        packed = (self.term.wiring.fields, layout.columns, layout.lead, 2, layout.lanes)
        return state.new_empty((len(state), steps, stages, *packed), dtype=state.dtype.to_real())

    def symbols(self) -> Tensor:
        """The term's symbols, packed once, as (symbol, column, lead, 1, lane)."""
        layout = self.layout
        kept = self.term.packed
        if layout not in kept:
            dtype = torch.float32 if self.itemsize == 4 else torch.float64
            shape = (len(self.term.symbols), layout.columns, layout.lead, 1, layout.lanes)
            packed = torch.empty(shape, dtype=dtype, device="cpu")
            for place, symbol in zip(packed, self.term.symbols):
                place.copy_(layout.pack(symbol.detach().to(dtype).expand(layout.modes)))
            kept.setdefault(layout, packed)
        return kept[layout]

    def kernel(self, is_adjoint: bool = False, extras: Extras = NO_EXTRAS) -> Kernel:
        """That of the run or, if it `is_adjoint`, of its adjoint."""
        wiring = self.term.wiring
        pattern = self.tableau.pattern
        weights = self.tableau.weights
        options = (weights.shape[2], self.tableau.coupled, weights.is_complex(), *extras)
        key = (self.itemsize, self.layout.lanes, is_adjoint, pattern, options)
        kernels = _kernels.setdefault(self.term, {})
        kernel = kernels.get(key)
        if kernel is None:
            if is_adjoint:
                wiring = wiring.adjoint
                pattern = mirrored(pattern)
            kernel = kernels[key] = Kernel(KernelSpec(self.layout, wiring, pattern, *options), self.symbols())
        return kernel

    def _forward_call(
        self, state: Tensor, drive: Drive, tapes: dict[str, Tensor | None]
    ) -> tuple[Kernel, dict[str, Any]]:
        arrays: dict[str, Any] = {"weights": self.weights(), **tapes}
        forced_fields = 0
        blended = (0, 0)
        if drive.table is not None:
            forced_fields = drive.table.shape[3]
            arrays["forcing"] = self._packed(drive.packed, drive.table)
        if drive.blend is not None:
            blended = (drive.blend.spectra.shape[2], drive.blend.shares.shape[-1])
            arrays |= self._blend_arrays(drive.blend)
        if drive.feedback is not None:
            forced_fields = self.term.wiring.fields
            arrays |= self._feedback_arrays(drive.feedback, state, arrays.get("forcing"))
        extras = Extras(forced_fields, *blended, drive.feedback is not None, tapes.get("sums") is not None)
        return self.kernel(False, extras), arrays

    def _packed(self, kept: dict[int, Tensor], array: Tensor) -> Tensor:
        lanes = self.layout.lanes
        if lanes not in kept:
            kept[lanes] = self.layout.pack(array.detach())
        return kept[lanes]

    def _adjoint_weights(self) -> Tensor:
        """The conjugate transposes of the `weights`."""
        weights = self.weights()
        if self.tableau.weights.is_complex():
            weights = weights * weights.new_tensor([[1.0], [-1.0]])
        if self.tableau.coupled:
            fields = self.term.wiring.fields
            weights = weights.unflatten(3, (fields, fields)).transpose(3, 4).flatten(3, 4).contiguous()
        return weights

    def _blend_arrays(self, blend: Blend) -> dict[str, Tensor]:
        spectra = blend.spectra.detach()
        with_slack = spectra.new_empty(spectra.numel() + self.layout.lanes)  # the kernel reads whole vectors
        with_slack[spectra.numel() :] = 0
        return {
            "spectra": with_slack[: spectra.numel()].view(spectra.shape).copy_(spectra),
            "first_items": torch.from_numpy(np.ascontiguousarray(blend.first, np.int64)),
            "shares": torch.from_numpy(np.ascontiguousarray(blend.shares, f"f{self.itemsize}")),
        }

    def _feedback_arrays(self, feedback: Feedback, state: Tensor, steady: Tensor | None) -> dict[str, Tensor | int]:
        layout = self.layout
        record = self.tape(state, 1, 1)
        steady = torch.zeros_like(record[:1]) if steady is None else steady
        field_index, *lead, last = np.unravel_index(feedback.modes.numpy(), state.shape[1:])
        block, lane = np.divmod(last, layout.lanes)
        column = (lead[1] * layout.blocks + block) if layout.ndim == 3 else block
        vector = field_index * layout.vectors + (column * layout.lead + lead[0] if lead else block)
        return {
            "record": record,
            "steady": steady,
            "forcing": torch.empty_like(record).copy_(steady),
            "rates": feedback.rates,
            "amplified": len(vector),
            "amplified_places": torch.from_numpy((2 * layout.lanes * vector + lane).astype(np.int64)),
            "amplified_weights": feedback.weights.contiguous(),
        }
