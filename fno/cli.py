"""The `fno` command."""

import math
from argparse import Action, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fno.experiments.studies import STUDIES
from fno.settings import Training
from torch_cfd._support.command_line import DATA, MODEL, RUNS, Parser, given, user_path
from torch_cfd._support.plugins import is_reference
from torch_cfd.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        "fno", description="Train, test and run a spatiotemporal Fourier neural operator, or another model."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[Namespace], None], text: str) -> Any:
        child = commands.add_parser(name, help=text, description=text)
        child.set_defaults(command=command)
        if name == "experiment":
            return child
        if name != "export":
            child.add_argument("data", nargs="?", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
            child.add_device()
        if name != "train":
            child.add_argument("--model", type=user_path, default=MODEL, help="a model folder (default: %(default)s)")
        if name in ("evaluate", "predict"):
            child.add_argument("--samples", type=int, metavar="N", help="at most this many trajectories")
            child.add_argument("--rollout", type=int, metavar="N", help="feed the model its own output for N frames")
        if name in ("predict", "export"):
            child.add_argument(
                "--out-steps", type=int, metavar="N", help="frames over the trained horizon (default: as trained)"
            )
        return child

    train = add("train", _train, "Train a model. After a stop or a kill, the same command continues.")
    train.add_output(MODEL, "the model folder")
    train.add_argument("--stop-after", type=int, metavar="EPOCH", help="pause at the end of this epoch")
    train.add_settings(
        "the model and its training (the model, and a dataset's preset and length, may change these defaults)",
        Training(),
    )
    evaluate = add("evaluate", _evaluate, "Print a model's errors on the trajectories that it has not seen.")
    evaluate.add_output(RUNS / "rollout", "the folder for a rollout's numbers and figures")
    predict = add("predict", _predict, "Write a model's forecasts for the trajectories that it has not seen.")
    predict.add_output(RUNS / "prediction.h5")
    export = add("export", _export, "Save a model as a torch.export program.")
    export.add_argument(
        "--resolution",
        type=int,
        nargs="+",
        metavar="N",
        help="the grid: one size, or one per axis (default: as trained)",
    )
    export.add_output(RUNS / "model.pt2")
    experiment = add("experiment", _experiment, "Compare losses as the Binned Spectral Power paper does. It resumes.")
    experiment.add_argument("name", choices=("sines", *STUDIES))
    experiment.add_argument(
        "--scale", choices=("small", "paper"), default="small", help="paper needs a GPU in 2-D and 3-D (default: small)"
    )
    experiment.add_argument(
        "--precision", choices=("float32", "bfloat16"), help="as in `fno train`; not for sines (default: float32)"
    )
    experiment.add_argument("--seeds", type=int, default=3, metavar="N", help="at most this many (default: 3)")
    experiment.add_argument("--jobs", type=int, metavar="N", help="runs at once (default: one per core, or 1 on a GPU)")
    experiment.add_output(None, "the folder for everything (default: runs/bsp-NAME, or runs/bsp-NAME-paper)")
    experiment.add_device()
    return parser.run(arguments)


def add_model(parser: Any) -> None:
    """Give a command `--model`, which `chosen_model` reads.

    Args:
        parser: The command's parser, or a group of it.
    """
    parser.add_argument(
        "--model",
        action=_ModelAction,
        type=user_path,
        default=MODEL,
        metavar="FOLDER",
        help="a model folder (default: %(default)s). For your own network, also give --model package.module:factory",
    )
    parser.set_defaults(factory=None)


class _ModelAction(Action):
    """Keeps a folder in `model`, and the name of a factory in `factory`."""

    def __call__(self, parser: Any, options: Namespace, value: Any, option_string: str | None = None) -> None:
        if is_reference(str(value)) and not value.exists():
            options.factory = str(value)
        else:
            options.model = value


def chosen_model(options: Namespace) -> tuple[Path, str | None]:
    """The model's folder, and "package.module:factory" if it was given.

    Args:
        options: What a parser with `add_model` has read.
    """
    return options.model, options.factory


def _train(options: Namespace) -> None:
    from fno.training.loop import train
    from torch_cfd._support import cluster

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
    if options.rollout is not None:
        return _evaluate_rollout(options)
    from tabulate import tabulate

    from fno.data.windows import unseen
    from fno.evaluation.forecasts import forecast_errors
    from fno.io.model_files import load
    from torch_cfd._support import cluster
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


def _evaluate_rollout(options: Namespace) -> None:
    from tabulate import tabulate

    from fno.evaluation.long_rollouts import LABELS, evaluate_rollout, summary
    from torch_cfd._support import cluster

    device = cluster.start(options.device)
    curves = evaluate_rollout(
        options.model, options.data, options.out, options.rollout, options.samples, device, options.overwrite
    )
    print(f"Rollouts of {options.rollout} frames from {len(curves['bounded'])} unseen trajectories")
    rows = [(LABELS[name], None if math.isnan(value) else value) for name, value in summary(curves).items()]
    print(tabulate(rows, floatfmt=".4g", missingval="-"))
    print(f"The numbers and figures are in {options.out}.")


def _experiment(options: Namespace) -> None:
    if options.seeds < 1 or (options.jobs is not None and options.jobs < 1):
        raise InputError("--seeds and --jobs must be at least 1")
    study = STUDIES.get(options.name, {}).get(options.scale)
    if options.precision:
        if study is None:
            raise InputError("the sines take no --precision")
        study = replace(study, training=study.training | {"precision": options.precision})
    from fno.experiments.runner import run_experiment
    from torch_cfd._support import cluster

    folder = options.out or RUNS / (f"bsp-{options.name}" + "-paper" * (options.scale == "paper"))
    device = cluster.start(options.device)
    print(run_experiment(options.name, study, folder, options.seeds, options.jobs, device, options.overwrite))
    print(f"The report and figures are in {folder}.")


def _predict(options: Namespace) -> None:
    if options.rollout is not None and options.out_steps is not None:
        raise InputError("a --rollout keeps the data's spacing, so it takes no --out-steps")
    from fno.evaluation.forecasts import predict
    from torch_cfd._support import cluster

    predict(
        options.model,
        options.data,
        options.out,
        options.out_steps,
        options.samples,
        cluster.start(options.device),
        options.overwrite,
        options.rollout,
    )


def _export(options: Namespace) -> None:
    from fno.io.exporting import export
    from fno.io.model_files import MODEL_FILE, load
    from torch_cfd._support.files import require_writable

    require_writable(options.out, options.overwrite, options.model / MODEL_FILE)
    model = load(options.model)
    shape = tuple(options.resolution or model.config.shape)
    export(model, shape * model.config.ndim if len(shape) == 1 else shape, options.out, options.out_steps)
    print(f"Wrote {options.out}.")
