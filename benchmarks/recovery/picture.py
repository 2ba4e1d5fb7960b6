"""The recovered small scales beside the true ones."""

from pathlib import Path

from torch import Tensor

import torch_cfd as cfd
from benchmarks.recovery.cases import STORED
from finetune.results import Refinement
from torch_cfd.diagnostics import relative_error
from torch_cfd.plots import draw_field, draw_spectrum, new_figure, save

COLOUR_RANGE = 5.0
"""The small scales' colours span this many times their RMS."""


def draw(result: Refinement, truth: Tensor, path: Path) -> None:
    """Draw the last known frame and the scales that it lacks.

    Args:
        result: A refinement from truncated frames.
        truth: The flow (x, y) at that frame, on its own fine grid.
        path: The file to write.
    """
    flow = result.flow.on(result.flow.grid.resized(truth.shape))
    coarse = cfd.Grid(STORED, flow.grid.length)
    recovered = flow.grid.resample(result.fine_state)
    true_small, recovered_small = (field - flow.grid.resample(coarse.resample(field)) for field in (truth, recovered))
    limit = COLOUR_RANGE * true_small.std().item()
    error = relative_error(recovered_small, true_small).item()

    figure, ((frame, true, found, spectra),) = new_figure(1, 4, width=3.3, height=3.1)
    draw_field(frame, coarse.resample(truth).numpy(), coarse.length, "last known frame, 64²")
    draw_field(true, true_small.numpy(), coarse.length, "the scales that it lacks", limit)
    draw_field(found, recovered_small.numpy(), coarse.length, f"recovered, error {error:.0e}", limit)
    draw_spectrum(spectra, flow, truth, "enstrophy", label="truth", color="0.75", linewidth=4)
    draw_spectrum(spectra, flow, recovered, "enstrophy", label="recovered")
    draw_spectrum(spectra, flow, recovered - truth, "enstrophy", label="its error")
    spectra.axvline(STORED[0] / 2, color="0.5", linestyle=":")
    spectra.legend(frameon=False)
    save(figure, path)
