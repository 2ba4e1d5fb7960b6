"""`python -m benchmarks [SUITE ...]`: print each suite's table, and save it with its figure."""

import argparse
import json
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from matplotlib.ticker import LogLocator, NullFormatter
from tabulate import tabulate
from tqdm import tqdm

from benchmarks import commands, cylinder, flows, interfaces, losses, networks, refinement, solver, studies
from benchmarks.harness import Bench, Row
from torch_cfd.errors import ResolutionWarning
from torch_cfd.plots.trajectory import new_figure, save

GPU_RATIO = 2
"""The target of every race on a GPU."""
SIZED_FOR_A_GPU = "large"


class Suite(NamedTuple):
    rows: Callable[[Bench], Iterator[Row]]
    target: str = ""
    met: Callable[[list[Row]], bool] = lambda rows: True


def mean_ratio(rows: list[Row], prefix: str = "") -> float:
    return statistics.geometric_mean(row["ratio"] for row in rows if row["case"].startswith(prefix))


def all_above(least: float) -> Callable[[list[Row]], bool]:
    return lambda rows: all(row["ratio"] >= least for row in rows)


def within_targets(rows: list[Row]) -> bool:
    return all(row["cost"] <= row["target"] for row in rows)


SUITES = {
    "steps": Suite(
        solver.steps,
        "8× in the geometric mean, and no case under 4×",
        lambda rows: mean_ratio(rows) >= 8 and all_above(4)(rows),
    ),
    "large": Suite(solver.large, "4×", all_above(4)),
    "gradient": Suite(solver.gradient, "3×", all_above(3)),
    "calls": Suite(interfaces.calls, "1.5×", all_above(1.5)),
    "closures": Suite(interfaces.closures, "3×", all_above(3)),
    "modules": Suite(interfaces.modules, "at most 1.4 times the module's own calls", within_targets),
    "forcings": Suite(interfaces.forcings, "each cost at most its target", within_targets),
    "accuracy": Suite(solver.accuracy, "4×", all_above(4)),
    "equations": Suite(
        solver.equations,
        "4× in every case",
        all_above(4),
    ),
    "flows": Suite(
        flows.flows,
        "8× over pyqg, 10× over Dedalus and 2× over exponax, in every case",
        flows.targets_are_met,
    ),
    "networks": Suite(networks.networks, "4×", all_above(4)),
    "refinement": Suite(
        refinement.refinement,
        "each at most its target",
        lambda rows: all(row["direct solves"] <= row["target"] for row in rows if "target" in row),
    ),
    "bsp": Suite(losses.bsp, "at most twice the transforms", lambda rows: all(row["cost"] <= 2 for row in rows)),
    "generation": Suite(commands.generation, "200×", all_above(200)),
    "scaling": Suite(
        commands.scaling,
        "the loader under 10% of an epoch",
        lambda rows: all(row.get("loader, %", 0) < 10 for row in rows),
    ),
    "startup": Suite(
        commands.startup,
        "--help under a second",
        lambda rows: all(row["seconds"] < 1 for row in rows if "help" in row["case"]),
    ),
    "memory": Suite(
        commands.memory, "2 GB and 4 GB", lambda rows: rows[0]["peak MB"] < 2000 and rows[1]["peak MB"] < 4000
    ),
    "convergence": Suite(studies.convergence),
    "taylor-green": Suite(
        studies.taylor_green,
        "within 10%",
        lambda rows: max(abs(rows[0]["height off, %"]), abs(rows[0]["time off, %"])) < 10,
    ),
    "cylinder": Suite(cylinder.cylinder, "within 5% on the finest grid", cylinder.meets_published),
}


def draw(name: str, rows: list[Row], path: Path) -> None:
    figure, (axes,) = new_figure(1, len(rows), width=4.4, height=3.2)
    for panel, row in zip(axes, rows):
        if name == "accuracy":
            for solver_name in dict.fromkeys(point["solver"] for point in row["curves"]):
                points = [
                    (point["seconds"], point["error"]) for point in row["curves"] if point["solver"] == solver_name
                ]
                panel.loglog(*zip(*points), "o-", label=solver_name)
            panel.set(xlabel="seconds", ylabel="relative error", title=row["case"].split(",")[0])
            panel.xaxis.set_minor_formatter(NullFormatter())
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.xaxis.set_major_formatter("{x:g}")
        else:
            panel.plot(*zip(*row["curves"]), label=row["case"])
            panel.plot(8.97, 0.01286, "k*", label="peak at 512³")
            panel.set(xlabel="$t$", ylabel="dissipation", title="Taylor–Green vortex, Re = 1600")
        panel.legend(frameon=False)
    save(figure, path)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Exits with 1 if a suite misses its target.")
    text = f"any of {', '.join(SUITES)} (default: all, but {SIZED_FOR_A_GPU} only on a GPU)"
    parser.add_argument("suites", nargs="*", help=text)
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' Python (default: %(default)s)"
    )
    parser.add_argument("--pyqg", type=Path, default=Bench.pyqg, help="pyqg's Python (default: %(default)s)")
    parser.add_argument("--dedalus", type=Path, default=Bench.dedalus, help="Dedalus's Python (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--repeats", type=int, default=3, help="interleaved rounds, of which the best counts (default: 3)"
    )
    parser.add_argument(
        "--full", action="store_true", help="every combination of size, batch, precision and rule; it takes hours"
    )
    parser.add_argument(
        "--runs",
        type=Path,
        default=Path("runs"),
        help="holds the models of `python -m benchmarks.forecasts` (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/benchmarks"),
        help="a folder whose results are replaced (default: %(default)s)",
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"unknown suite {unknown.pop()!r}")
    warnings.simplefilter("ignore", ResolutionWarning)  # small grids are timed on purpose
    options.out.mkdir(parents=True, exist_ok=True)
    usual = [name for name in SUITES if name != SIZED_FOR_A_GPU or options.device == "cuda"]
    missed = False
    with (
        tempfile.TemporaryDirectory(dir=options.out) as folder,
        closing(
            Bench(
                options.peers,
                Path(folder).resolve(),
                options.device,
                options.repeats,
                options.full,
                options.runs,
                options.pyqg,
                options.dedalus,
            )
        ) as bench,
    ):
        for name in options.suites or usual:
            suite = SUITES[name]
            print(f"\n## {name}\n{' '.join((suite.rows.__doc__ or '').split())}\n", flush=True)
            rows = list(tqdm(suite.rows(bench), name, unit="row", leave=False))
            (options.out / f"{name}.json").write_text(json.dumps(rows, indent=1))
            print(
                tabulate(
                    [{k: v for k, v in row.items() if k != "curves"} for row in rows], "keys", "github", floatfmt=".3g"
                )
            )
            if "curves" in rows[0]:
                draw(name, rows, options.out / f"{name}.png")
            if len(rows) > 1 and "ratio" in rows[0]:
                print(f"\nGeometric mean: {mean_ratio(rows):.1f}×.")
            if options.device == "cuda" and "ratio" in rows[0]:
                suite = suite._replace(target=f"{GPU_RATIO}× on a GPU", met=all_above(GPU_RATIO))
            if suite.target:
                missed |= not suite.met(rows)
                print(f"Target, {suite.target}: {'met' if suite.met(rows) else 'MISSED'}.", flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
