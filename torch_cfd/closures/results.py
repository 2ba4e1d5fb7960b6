"""What a comparison found: as data, as a table and as a figure."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from tabulate import tabulate

from torch_cfd.closures.contenders import PLAIN
from torch_cfd.closures.solvers import ClosedSolver
from torch_cfd.runs.grids import shape_text
from torch_cfd.runs.parts import from_data

SHOWN_COEFFICIENTS = ("coefficient", "viscosity", "onset")


class Row(BaseModel):
    """One solver and its scores. A score is None where its run blew up, or was not made.

    Attributes:
        model: The closure's name, or "none".
        shape: The computing grid.
        padded: Whether products are free of aliasing.
        closure: The fitted closure as data.
        dt: The step.
        errors: The mean relative error of each forecast frame.
        bounded_frames: How many frames of the long run were bounded.
        spectrum: The long run's mean spectrum.
        spectrum_error: Its mean ratio to the data's, either way, less 1.
        seconds: The time of one forecast.
        gain: The plain solver's last error in that time, divided by this one's.
    """

    model: str
    shape: tuple[int, ...]
    padded: bool
    closure: dict[str, Any] | None
    dt: float
    errors: list[float] | None
    bounded_frames: int | None = None
    spectrum: list[float] | None = None
    spectrum_error: float | None = None
    seconds: float | None = None
    gain: float | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is the solver as it comes."""
        return self.closure is None

    @property
    def grid(self) -> str:
        """The grid in words."""
        return shape_text(self.shape) + ("" if self.padded else ", unpadded")

    def solver(self) -> ClosedSolver:
        """The solver, if its closure is built in."""
        return ClosedSolver(self.shape, from_data(self.closure, "closure"), self.dt)


class Results(BaseModel):
    """A whole comparison, as `results.json` holds it.

    Attributes:
        settings: The job's.
        spacing: The time between frames.
        wavenumbers: The spectra's shells.
        spectrum: The mean spectrum of the data.
        rows: By the name of each one's files.
    """

    settings: dict[str, Any]
    spacing: float
    wavenumbers: list[float]
    spectrum: list[float]
    rows: dict[str, Row] = {}

    def table(self) -> str:
        """One line for each solver."""
        headers = ["closure", "grid", "steps", "ms", "first error", "last error", "gain", "bounded", "spectrum"]
        lines = [
            [
                _label(row),
                row.grid,
                round(self.spacing / row.dt),
                None if row.seconds is None else f"{1000 * row.seconds:.1f}",
                *((f"{row.errors[0]:.3g}", f"{row.errors[-1]:.3g}") if row.errors else ("blows up", None)),
                None if row.gain is None else f"{row.gain:.2f}",
                row.bounded_frames,
                None if row.spectrum_error is None else f"{row.spectrum_error:.0%}",
            ]
            for row in self.rows.values()
        ]
        return tabulate(lines, headers, disable_numparse=True)

    def draw(self, path: Path) -> None:
        """Write a figure of the error against the frame, the last error against the cost, and the long-run spectra."""
        from matplotlib import colormaps

        from torch_cfd.plots.drawing import new_figure, save

        figure, ((growth, cost, spectra),) = new_figure(1, 3, 4.4, 4.4)
        rows = [row for row in self.rows.values() if row.errors]
        plain = [row for row in rows if row.is_plain]
        greys = iter(np.linspace(0.75, 0.0, len(plain)))
        colours = iter(np.resize(colormaps["tab20"](np.r_[0:14:2, 16:20:2, 1:14:2]), (len(rows), 4)))
        cost.loglog([row.seconds for row in plain], [row.errors[-1] for row in plain if row.errors], "k:")
        for row in rows:
            assert row.errors is not None
            style = {"color": str(next(greys)), "linestyle": "--"} if row.is_plain else {"color": next(colours)}
            growth.semilogy(range(1, len(row.errors) + 1), row.errors, label=f"{row.model}, {row.grid}", **style)
            cost.loglog(row.seconds, row.errors[-1], "s" if row.is_plain else "o", color=style["color"])
            if row.spectrum:
                spectra.loglog(self.wavenumbers, row.spectrum, linewidth=1, **style)
        spectra.loglog(self.wavenumbers, self.spectrum, "k.", label="data")
        spectra.legend()
        growth.set(xlabel="frame", ylabel="relative error", title="Forecasts")
        cost.set(xlabel="seconds a forecast", ylabel="error of the last frame", title="Error against cost")
        spectra.set(xlabel="$|k|$", ylabel="half the mean square per shell", title="Long runs")
        figure.legend(*growth.get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize="small")
        save(figure, path)


def _label(row: Row) -> str:
    """The model's name, with what was tuned."""
    closure = {} if row.model == PLAIN else row.closure or {}
    values = [f"{closure[name]:.2g}" for name in SHOWN_COEFFICIENTS if name in closure]
    return f"{row.model} ({', '.join(values)})" if values else row.model
