"""The `fno` command."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from fno.settings import Training
from torch_cfd.command_line import DATA, MODEL, RUNS, Parser, given, user_path


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("fno", description="Train, test and run a spatiotemporal Fourier neural operator.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[Namespace], None], text: str) -> Any:
        child = commands.add_parser(name, help=text, description=text)
        child.set_defaults(command=command)
        if name != "export":
            child.add_argument("data", nargs="?", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
            child.add_device()
        if name != "train":
            child.add_argument("--model", type=user_path, default=MODEL, help="a model folder (default: %(default)s)")
        if name in ("evaluate", "predict"):
            child.add_argument("--samples", type=int, metavar="N", help="at most this many trajectories")
        if name in ("predict", "export"):
            child.add_argument(
                "--out-steps", type=int, metavar="N", help="frames over the trained horizon (default: as trained)"
            )
        return child

    train = add("train", _train, "Train a model. After a stop or a kill, the same command continues.")
    train.add_output(MODEL, "the model folder")
    train.add_argument("--stop-after", type=int, metavar="EPOCH", help="pause at the end of this epoch")
    train.add_settings(
        "the model and its training (a dataset's preset and length may change these defaults)", Training()
    )
    add("evaluate", _evaluate, "Print a model's errors on the trajectories that it has not seen.")
    add("predict", _predict, "Write a model's forecasts for the trajectories that it has not seen.").add_output(
        RUNS / "prediction.h5"
    )
    export = add("export", _export, "Save a model as a torch.export program.")
    export.add_argument(
        "--resolution", type=int, nargs="+", default=[64], metavar="N", help="the grid: one size or two (default: 64)"
    )
    export.add_output(RUNS / "model.pt2")
    return parser.run(arguments)


def _train(options: Namespace) -> None:
    from fno.training import train
    from torch_cfd import cluster

    device = cluster.start(options.device)
    train(
        options.data,
        options.out,
        device=device,
        overwrite=options.overwrite,
        stop_after=options.stop_after,
        **given(options, Training),
    )


def _evaluate(options: Namespace) -> None:
    from tabulate import tabulate

    from fno.evaluation import forecast_errors
    from fno.model_files import load
    from fno.windows import unseen
    from torch_cfd import cluster
    from torch_cfd.storage import Dataset

    model = load(options.model, cluster.start(options.device))
    with Dataset(options.data) as data:
        rows = unseen(model, data, options.samples)
        errors = forecast_errors(model, data, rows)
    labels = ("model, final frame", "model, all frames", "last input repeated, final frame")
    table = [[label, values.mean().item(), values.max().item()] for label, values in zip(labels, errors.values())]
    print(
        f"Relative L2 error on {len(rows)} unseen "
        f"trajectories\n{tabulate(table, ['', 'mean', 'worst'], floatfmt='.2e')}"
    )


def _predict(options: Namespace) -> None:
    from fno.evaluation import predict
    from torch_cfd import cluster

    predict(
        options.model,
        options.data,
        options.out,
        options.out_steps,
        options.samples,
        cluster.start(options.device),
        options.overwrite,
    )


def _export(options: Namespace) -> None:
    from fno.exporting import export
    from fno.model_files import MODEL_FILE, load
    from torch_cfd.files import require_writable

    require_writable(options.out, options.overwrite, options.model / MODEL_FILE)
    export(
        load(options.model),
        tuple(options.resolution * (2 if len(options.resolution) == 1 else 1)),
        options.out,
        options.out_steps,
    )
    print(f"Wrote {options.out}.")
