"""The `finetune` and `spectral-refiner` commands."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from finetune.pipeline.experiments import EXPERIMENTS
from finetune.settings import History, Tuning
from fno.cli import add_model, chosen_model
from fno.settings import Training
from torch_cfd._support.command_line import DATA, RUNS, Parser, given, user_path
from torch_cfd.errors import InputError

NOT_CONVERGED = 3


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `finetune` with `arguments`, or with the process's own, and return its exit status."""
    parser = Parser(
        "finetune",
        description="Recover the flow from the known frames, and tune a model's last layer against the PDE residual, "
        "for each trajectory that the model has not seen.",
        epilog=f"The exit status is {NOT_CONVERGED} if a trajectory did not converge. After a stop or a kill, the "
        "same command continues.",
    )
    parser.set_defaults(command=_finetune)
    parser.add_argument("--data", type=user_path, default=DATA, help="a dataset (default: %(default)s)")
    source = parser.add_mutually_exclusive_group()
    add_model(source)
    source.add_argument(
        "--prediction",
        type=user_path,
        metavar="FILE",
        help="refine another model's output: a file from `fno predict`, or an array (sample, time, x, y) that "
        "continues the dataset's samples",
    )
    parser.add_equation()
    parser.add_argument(
        "--in-steps", type=int, metavar="N", help="the known frames; an array needs it (default: the model's)"
    )
    parser.add_argument(
        "--out-steps", type=int, metavar="N", help="frames over the model's horizon (default: as trained)"
    )
    parser.add_argument("--samples", type=int, metavar="N", help="at most this many trajectories")
    parser.add_argument("--estimate-only", action="store_true", help="print error estimates; tune and write nothing")
    parser.add_argument(
        "--solve-truth",
        action="store_true",
        help="where the frames are exact, measure errors against a fine float64 solve, not the dataset's frames",
    )
    parser.add_argument("--save-layers", action="store_true", help="save each tuned layer in the folder OUT-layers")
    parser.add_argument(
        "--save-fine", action="store_true", help="save each trajectory on its finer grid in the folder OUT-fine"
    )
    parser.add_output(RUNS / "refined.h5")
    parser.add_device()
    parser.add_settings("the known frames", History())
    parser.add_settings("tuning", Tuning(), skip=History.model_fields)
    return parser.run(arguments)


def pipeline_main(arguments: Sequence[str] | None = None) -> int:
    """Run `spectral-refiner` with `arguments`, or with the process's own, and return its exit status."""
    parser = Parser(
        "spectral-refiner",
        description="Generate data, train an ST-FNO, fine-tune it, and draw the results. After a stop or a kill, the "
        "same command continues.",
    )
    parser.set_defaults(command=_pipeline)
    parser.add_argument(
        "preset", nargs="?", choices=EXPERIMENTS, default="forced-turbulence", help="the flow (default: %(default)s)"
    )
    parser.add_argument(
        "--scale",
        choices=("small", "paper"),
        default="small",
        help="small takes minutes; paper tests at 256 x 256, with baselines (default: small)",
    )
    parser.add_argument(
        "--samples", type=int, metavar="N", help="trajectories for training and validation (default: the scale's)"
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="(default: the preset's)")
    parser.add_argument(
        "--form", choices=("vorticity", "velocity"), default="vorticity", help="the variable (default: vorticity)"
    )
    parser.add_argument("--dealias", choices=("3/2", "2/3"), default="3/2", help="the dealiasing rule (default: 3/2)")
    parser.add_argument("--compare-loss", metavar="TEXT", help="also train and refine with this loss, such as h1+bsp")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the data and the training (default: 0)")
    parser.add_output(None, "the folder for everything (default: runs/PRESET, or runs/PRESET-paper)")
    parser.add_device()
    parser.add_settings("tuning (the stepper also generates the data)", Tuning(), skip=History.model_fields)
    return parser.run(arguments)


def _finetune(options: Namespace) -> int:
    tuning = Tuning(**given(options, Tuning))
    if options.prediction and (options.out_steps or options.save_layers):
        raise InputError("--out-steps and --save-layers need a --model")
    if options.samples is not None and options.samples < 1:
        raise InputError(f"samples must be at least 1; got {options.samples}")
    from finetune.forecasts import FileForecasts, Forecasts, ModelForecasts
    from finetune.job import Extras, estimate_dataset, refine_dataset
    from finetune.summary import estimates_text
    from torch_cfd._support import cluster
    from torch_cfd.storage import Dataset

    device = cluster.start(options.device)
    with Dataset(options.data) as data, ExitStack() as stack:
        forecasts: Forecasts
        if options.prediction:
            forecasts = FileForecasts(options.prediction, data, options.samples, options.in_steps, stack)
        else:
            folder, factory = chosen_model(options)
            forecasts = ModelForecasts(
                folder, data, options.samples, options.out_steps, device, options.in_steps, factory
            )
        if options.estimate_only:
            text = estimates_text(estimate_dataset(forecasts, tuning, device), tuning.norm)
            return _finish(text, converged=True)
        extras = Extras(options.solve_truth, options.save_layers, options.save_fine)
        summary = refine_dataset(forecasts, options.out, tuning, device, extras, options.overwrite)
    return _finish(str(summary), summary.converged)


def _pipeline(options: Namespace) -> int:
    experiment = EXPERIMENTS[options.preset][options.scale].configured(
        options.samples, options.epochs, options.form, options.dealias, options.seed, given(options, Tuning)
    )
    if options.compare_loss is not None:
        experiment = replace(experiment, compared_loss=Training(loss=options.compare_loss).loss)
    from finetune.pipeline.run import run
    from torch_cfd._support import cluster

    name = f"{options.preset}-paper" if options.scale == "paper" else options.preset
    folder = options.out or RUNS / name
    summaries, report = run(experiment, folder, cluster.start(options.device), options.overwrite)
    text = "\n".join([*map(str, summaries), "", report, f"The report and figures are in {folder}."])
    return _finish(text, all(summary.converged for summary in summaries))


def _finish(text: str, converged: bool) -> int:
    from torch_cfd._support import cluster

    if cluster.is_leader():
        print(text)
    return 0 if converged else NOT_CONVERGED
