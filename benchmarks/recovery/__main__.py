"""Run the cases, keeping each finished trajectory so that a stopped run continues, and print their tables."""

import argparse
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import data_gen
from benchmarks.recovery import picture
from benchmarks.recovery.cases import CASES, FNO_PAPER, KNOWN, Case, file_trajectory
from benchmarks.recovery.scores import METHODS, score
from torch_cfd._support.files import replacing
from torch_cfd.errors import ResolutionWarning
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

MOST_SECONDS = 30.0
ESTIMATE_FACTOR = 3.0
REFINED = "refined, H⁻¹"

Rows = list[dict[str, Any]]


def main() -> int:
    """Exit with 1 if a case misses its error or its time."""
    parser = argparse.ArgumentParser("python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--samples", type=int, default=8, help="test trajectories for each case (default: 8)")
    parser.add_argument("--fno-file", type=Path, help="a .mat file in the FNO paper's layout, at a viscosity of 1e-5")
    parser.add_argument("--prepare", action="store_true", help="only make the data and train the networks")
    parser.add_argument("--out", type=Path, default=Path("runs/recovery"), help="the folder (default: %(default)s)")
    options = parser.parse_args()
    unknown = set(options.cases) - CASES.keys()
    if unknown:
        parser.error(f"unknown case {unknown.pop()!r}")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    warnings.simplefilter("ignore", ResolutionWarning)

    results = {}
    for name in options.cases or CASES:
        if CASES[name].family is FNO_PAPER and options.fno_file is None:
            logger.info("Skipping %s, which needs --fno-file.", name)
        else:
            results[CASES[name]] = _rows(name, options)
    if options.prepare:
        return 0
    print(_errors_table(results), _estimates_table(results), sep="\n\n")
    return int(not all(_met(case, rows) for case, rows in results.items()))


def _rows(name: str, options: argparse.Namespace) -> Rows:
    case = CASES[name]
    network = case.family.network(options.out)
    imported = options.out / "fno-file.h5"
    count = options.samples
    if case.family is FNO_PAPER:
        data_gen.import_file(options.fno_file, imported, viscosity=1e-5)
        with Dataset(imported) as data:
            count = min(count, data.samples)
    rows = []
    for number in range(count):
        if case.family is FNO_PAPER:
            flow, fine, times = file_trajectory(imported, number)
        else:
            flow, fine, times = case.family.trajectory(number, options.out)
        path = options.out / "scores" / f"{name}-{number}.json"
        if options.prepare:
            continue
        if not path.exists():
            frames = case.sampled(fine)
            row, result = score(case, network, flow, case.history(frames, number), frames[KNOWN:], times)
            logger.info("%s %d: error %.1e in %.0f s; %s", name, number, *row[REFINED], row["findings"])
            if (name, number) == ("truncated", 0):
                picture.draw(result, fine[KNOWN - 1], options.out / "recovered-scales.png")
            with replacing(path) as temporary:
                temporary.write_text(json.dumps(row), "utf-8")
        rows.append(json.loads(path.read_text("utf-8")))
    return rows


def _met(case: Case, rows: Rows) -> bool:
    errors, seconds = np.array([row[REFINED] for row in rows]).T
    return bool(errors.mean() <= case.target and seconds.max() <= MOST_SECONDS)


def _errors_table(results: dict[Case, Rows]) -> str:
    table = []
    for case, rows in results.items():
        means = (np.mean([row[method] for row in rows], 0) for method in METHODS)
        table.append([case.title, *(f"{error:.1e} ({seconds:.2g} s)" for error, seconds in means)])
    return tabulate(table, ["known frames", *METHODS], "github")


def _estimates_table(results: dict[Case, Rows]) -> str:
    table = []
    for case, rows in results.items():
        errors, seconds = np.array([row[REFINED] for row in rows]).T
        ratios = np.array([row["estimate"] for row in rows]) / errors
        close = (np.abs(np.log(ratios)) <= np.log(ESTIMATE_FACTOR)).sum()
        grids = ", ".join(f"{grid}²" for grid in sorted({row["grid"] for row in rows}))
        viscosity = max(row["viscosity error"] for row in rows)
        table.append(
            [
                case.title,
                grids,
                f"{errors.max():.1e}",
                f"{seconds.max():.0f}",
                f"{ratios.min():.2g} to {ratios.max():.2g}",
                f"{close} of {len(rows)}",
                f"{viscosity:.3%}" if viscosity else "",
                "met" if _met(case, rows) else "MISSED",
            ]
        )
    headers = ["known frames", "grids", "worst error", "worst seconds", "estimate / error", "within 3×", "worst ν"]
    return tabulate(table, [*headers, "target"], "github", disable_numparse=True)


if __name__ == "__main__":
    raise SystemExit(main())
