"""A comparison of a model with the solver, as text and as a figure."""

import json
import math
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

from fno.evaluation.baseline import Comparison
from torch_cfd._support.files import exclusive, replacing, require_writable
from torch_cfd._support.jobs import Job
from torch_cfd.plots import new_figure, save

NUMBERS = "error-against-time.json"
FIGURE = "error-against-time.png"
WRITER = "fno evaluate"


def describe(comparison: Comparison) -> str:
    """The table of a `comparison`, who wins at equal time, and when training pays off."""
    model = comparison.model
    solvers = [*comparison.plain, *filter(None, [comparison.closed])]
    rows = [[model.name, model.error, 1e3 * model.seconds]]
    rows += [[f"solver, {point.name}", point.error, 1e3 * point.seconds] for point in solvers]
    lines = [
        f"Beside the solver, from the same frames of {comparison.samples} trajectories",
        tabulate(rows, ["", "error, all frames", "ms a forecast"], floatfmt=["", ".2e", ".1f"]),
    ]
    theirs = comparison.solver_error
    if math.isinf(theirs) and math.isfinite(model.error):
        lines.append("At equal time the model wins: no solver here gives a forecast that fast.")
    else:
        winner = "model" if model.error < theirs else "solver"
        lines.append(
            f"At equal time the {winner} wins: the solver errs by {theirs:.2g}, the model by {model.error:.2g}."
        )
    forecasts = comparison.break_even
    if forecasts is None:
        lines.append("When training pays off is not known.")
    elif math.isinf(forecasts):
        lines.append("Training never pays off: the solver reaches the model's error sooner.")
    else:
        bound = "at most " if math.isinf(comparison.solver_seconds) else ""
        lines.append(f"Training pays off after {bound}{math.ceil(forecasts):,} forecasts, not counting its data.")
    return "\n".join(lines)


def is_free(folder: Path, job: Job, overwrite: bool) -> bool:
    """Whether the comparison `job` may be written into `folder`, which it may not over another evaluation's.

    Args:
        folder: Where it would go.
        job: Its model and data.
        overwrite: Whether the user asked to replace what is there.

    Raises:
        InputError: The folder has files of these names that are no evaluation's.
    """
    try:
        stored = json.loads((folder / NUMBERS).read_bytes())
        earlier = stored["job"] if stored["written by"] == WRITER else None
    except (OSError, ValueError, KeyError, TypeError):
        earlier = None
    for name in (NUMBERS, FIGURE):
        require_writable(folder / name, overwrite or earlier is not None)
    return overwrite or earlier is None or job.matches(earlier)


def write(comparison: Comparison, folder: Path, job: Job) -> None:
    """Save the numbers and the figure of a `comparison` in `folder`, with the `job` that made it."""
    points = [comparison.model, *comparison.plain, *filter(None, [comparison.closed])]
    records = [point._asdict() | {"error": point.error if math.isfinite(point.error) else None} for point in points]
    with exclusive(folder / FIGURE):
        with replacing(folder / NUMBERS) as temporary:
            numbers = {"written by": WRITER, "job": job.settings, "points": records}
            temporary.write_text(json.dumps(numbers, indent=1) + "\n")
        save(_figure(comparison), folder / FIGURE)


def _figure(comparison: Comparison) -> Figure:
    figure, ((axes,),) = new_figure(1, 1, width=4.8, height=3.4)
    plain = comparison.plain
    axes.loglog([1e3 * point.seconds for point in plain], [point.error for point in plain], "o-", label="solver")
    for point in plain:
        grid = point.name.partition(" at ")[2]
        axes.annotate(grid, (1e3 * point.seconds, point.error), (4, 4), textcoords="offset points", fontsize=7)
    for other, marker in ((comparison.closed, "s"), (comparison.model, "*")):
        if other is not None:
            axes.loglog(1e3 * other.seconds, other.error, marker, markersize=9, label=other.name)
    axes.set(xlabel="milliseconds a forecast", ylabel="relative L² error, all frames")
    axes.legend(frameon=False)
    return figure
