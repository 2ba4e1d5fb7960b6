"""The `fno` command. Each subcommand imports its code when it runs, so that `--help` does not wait for torch."""

import logging
import math
from argparse import SUPPRESS, Action, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fno.experiments.studies import STUDIES
from fno.settings import CUSTOM, MODEL_SETTINGS, Training
from torch_cfd._support.command_line import DATA, MODEL, RUNS, Parser, given, user_path
from torch_cfd._support.plugins import is_reference
from torch_cfd.errors import InputError

logger = logging.getLogger(__name__)

ERROR_LABELS = {
    "error": "model, final frame",
    "all_frames_error": "model, all frames (the FNO paper's measure)",
    "persistence_error": "last input repeated, final frame",
    "vrmse": "model, VRMSE (The Well's measure)",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `fno`, and return its exit status.

    Args:
        arguments: The words after the program's name. By default this process's.
    """
    parser = Parser(
        "fno", description="Train, test and run a spatiotemporal Fourier neural operator, or another model."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[Namespace], None], text: str) -> Parser:
        child: Parser = commands.add_parser(name, help=text, description=text)
        child.set_defaults(command=command)
        return child

    _train_flags(add("train", _train, "Train a model. After a stop or a kill, the same command continues."))
    _evaluate_flags(add("evaluate", _evaluate, "Print a model's errors on the trajectories that it has not seen."))
    _predict_flags(add("predict", _predict, "Write a model's forecasts for the trajectories that it has not seen."))
    _export_flags(add("export", _export, "Save a model as a torch.export program."))
    _experiment_flags(add("experiment", _experiment, "Compare losses as the Binned Spectral Power paper does."))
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


def _data_flags(parser: Parser) -> None:
    parser.add_argument("data", nargs="?", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
    parser.add_device()
    parser.add_equation()


def _forecast_flags(parser: Parser) -> None:
    _data_flags(parser)
    add_model(parser)
    parser.add_argument("--samples", type=int, metavar="N", help="at most this many trajectories")
    parser.add_argument("--rollout", type=int, metavar="N", help="feed the model its own output for N frames")


def _out_steps_flag(parser: Parser) -> None:
    text = "frames over the trained horizon (default: as trained)"
    parser.add_argument("--out-steps", type=int, metavar="N", help=text)


def _train_flags(parser: Parser) -> None:
    _data_flags(parser)
    parser.add_output(MODEL, "the model folder")
    ours = ", ".join(name for name in MODEL_SETTINGS if name != CUSTOM)
    text = f"{ours}, or your own as package.module:factory (default: lstm in 1-D, st-fno in 2-D, unet in 3-D)"
    parser.add_argument("--model", default=SUPPRESS, metavar="NAME", help=text)
    parser.add_argument("--stop-after", type=int, metavar="EPOCH", help="pause at the end of this epoch")
    parser.add_argument("--tensorboard", action="store_true", help="also write the metrics to OUT/tensorboard")
    title = "the model and its training (the model and the dataset may change these defaults)"
    parser.add_settings(title, Training(), skip=["model"])


def _train(options: Namespace) -> None:
    from fno.training.job import train
    from torch_cfd._support import cluster

    train(
        options.data,
        options.out,
        device=cluster.start(options.device),
        overwrite=options.overwrite,
        stop_after=options.stop_after,
        tensorboard=options.tensorboard,
        **given(options, Training),
    )


def _evaluate_flags(parser: Parser) -> None:
    _forecast_flags(parser)
    text = "also time the model against the solver, where the data state their equation (default: yes)"
    parser.add_argument("--baseline", action=BooleanOptionalAction, default=True, help=text)
    parser.add_output(None, "the folder for the numbers and figures (default: runs/evaluation, or runs/rollout)")


def _evaluate(options: Namespace) -> None:
    if options.rollout is not None:
        return _evaluate_rollout(options)
    from tabulate import tabulate

    from fno.evaluation.scores import STANDARDISED, evaluate
    from torch_cfd._support import cluster

    folder, factory = chosen_model(options)
    device = cluster.start(options.device)
    scores = evaluate(folder, options.data, samples=options.samples, device=device, factory=factory)
    titles = {
        "": f"Relative L2 error on {len(scores.rows)} unseen trajectories",
        STANDARDISED: "\nThe same with each channel less its mean, in units of its deviation",
    }
    if scores.rows.start:
        titles[""] += f", from frame {scores.rows.start} on"
    for prefix, title in titles.items():
        if prefix + "error" in scores:
            rows = [
                [label, scores[prefix + name], scores.errors[prefix + name].max().item()]
                for name, label in ERROR_LABELS.items()
            ]
            print(title)
            print(tabulate(rows, ["", "mean", "worst"], floatfmt=".2e"))
    if options.baseline:
        _compare(options, device)


def _compare(options: Namespace, device: Any) -> None:
    from fno.evaluation import verdict
    from fno.evaluation.baseline import compare
    from fno.io.model_files import fingerprint
    from torch_cfd._support import cluster
    from torch_cfd._support.jobs import Job

    if not cluster.is_leader():
        return
    out = options.out or RUNS / "evaluation"
    folder, factory = chosen_model(options)
    job = Job({"model": fingerprint(folder), "data": str(options.data.resolve()), "samples": options.samples})
    is_free = verdict.is_free(out, job, options.overwrite)
    try:
        comparison = compare(folder, options.data, samples=options.samples, device=device, factory=factory)
    except InputError as error:
        logger.info("There is no solver to compare with: %s", error)
        return
    print(f"\n{verdict.describe(comparison)}")
    if not is_free:
        logger.warning("%s holds another evaluation, which stays. Choose another --out, or pass --overwrite.", out)
        return
    verdict.write(comparison, out, job)
    logger.info("The numbers and the figure are in %s.", out)


def _evaluate_rollout(options: Namespace) -> None:
    from tabulate import tabulate

    from fno.evaluation.long_rollouts import LABELS, evaluate_rollout, summary
    from torch_cfd._support import cluster

    folder, factory = chosen_model(options)
    device = cluster.start(options.device)
    out = options.out or RUNS / "rollout"
    curves = evaluate_rollout(
        folder, options.data, out, options.rollout, options.samples, device, options.overwrite, factory=factory
    )
    print(f"Rollouts of {options.rollout} frames from {len(curves['bounded'])} unseen trajectories")
    rows = [(LABELS[name], None if math.isnan(value) else value) for name, value in summary(curves).items()]
    print(tabulate(rows, floatfmt=".4g", missingval="-"))
    logger.info("The numbers and figures are in %s.", out)


def _predict_flags(parser: Parser) -> None:
    _forecast_flags(parser)
    _out_steps_flag(parser)
    text = "go on even if the data's box, equation or forcing is not that of the model's training"
    parser.add_argument("--other-physics", action="store_true", help=text)
    parser.add_output(RUNS / "prediction.h5")


def _predict(options: Namespace) -> None:
    from fno.evaluation.forecasts import predict
    from torch_cfd._support import cluster

    _keep_the_settings_file(options)
    folder, factory = chosen_model(options)
    predict(
        folder,
        options.data,
        options.out,
        out_steps=options.out_steps,
        samples=options.samples,
        device=cluster.start(options.device),
        overwrite=options.overwrite,
        rollout=options.rollout,
        other_physics=options.other_physics,
        factory=factory,
    )


def _export_flags(parser: Parser) -> None:
    add_model(parser)
    _out_steps_flag(parser)
    text = "the grid: one size, or one per axis (default: as trained)"
    parser.add_argument("--resolution", type=int, nargs="+", metavar="N", help=text)
    parser.add_output(RUNS / "model.pt2")


def _export(options: Namespace) -> None:
    from fno.io.exporting import export
    from fno.io.model_files import load, model_path
    from fno.models import as_forecaster
    from torch_cfd._support.files import require_writable

    _keep_the_settings_file(options)
    folder, factory = chosen_model(options)
    require_writable(options.out, options.overwrite, model_path(folder))
    model = as_forecaster(load(folder, model=factory))
    shape = tuple(options.resolution or model.config.shape)
    export(model, shape * model.config.ndim if len(shape) == 1 else shape, options.out, options.out_steps)
    logger.info("Wrote %s.", options.out)


def _keep_the_settings_file(options: Namespace) -> None:
    from torch_cfd._support.files import require_distinct

    if options.config is not None:
        require_distinct(options.out, options.config)


def _experiment_flags(parser: Parser) -> None:
    parser.add_argument("name", choices=("sines", *STUDIES))
    parser.add_argument(
        "--scale", choices=("small", "paper"), default="small", help="paper needs a GPU in 2-D and 3-D (default: small)"
    )
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16"), help="as in `fno train`; not for sines (default: float32)"
    )
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="at most this many (default: 3)")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once (default: one per core, or 1 on a GPU)")
    parser.add_output(None, "the folder for everything (default: runs/bsp-NAME, or runs/bsp-NAME-paper)")
    parser.add_device()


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

    suffix = "-paper" if options.scale == "paper" else ""
    folder = options.out or RUNS / f"bsp-{options.name}{suffix}"
    device = cluster.start(options.device)
    print(run_experiment(options.name, study, folder, options.seeds, options.jobs, device, options.overwrite))
    logger.info("The report and figures are in %s.", folder)
