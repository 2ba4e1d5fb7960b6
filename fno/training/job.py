"""`train`: a training as a job that fills a model folder, and that resumes after a stop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fno.data.compatibility import physics_of, source_of
from fno.data.seen import record_of
from fno.data.splits import Split
from fno.data.windows import require_no_gaps
from fno.io import model_files
from fno.io.model_files import CHECKPOINT_FILE, MODEL_FILE
from fno.io.tensor_files import read_tensors
from fno.losses.objective import Loss
from fno.models import Forecaster, Wrapped, as_forecaster
from fno.models.wrapped import ModuleLike
from fno.settings import CUSTOM
from fno.training.checkpoint import Progress, restore, save_checkpoint, stored_job
from fno.training.custom import code_identity, loss_functions
from fno.training.loop import Loop
from fno.training.metrics import METRICS_FILE, Metrics
from fno.training.recipes import REVISION, Plan, plan
from torch_cfd._support import cluster, plugins
from torch_cfd._support.files import exclusive, replacement_path, require_distinct, unfinished_paths
from torch_cfd._support.jobs import Job
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """What `train` returns.

    Attributes:
        model: The trained model, ready for inference. A user's own module is its attribute `module`.
        history: For each epoch, its number `epoch`, its mean `loss`, and any `validation_error`.
        finished: False after a pause.
    """

    model: Forecaster
    history: list[dict[str, float]]
    finished: bool = True


def train(
    data: Path | str,
    out: Path | str,
    *,
    model: ModuleLike | None = None,
    loss: Loss | str | None = None,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    stop_after: int | None = None,
    after_epoch: Callable[[int, Forecaster], None] | None = None,
    tensorboard: bool = False,
    **settings: Any,
) -> TrainingResult:
    """Train a model on a dataset, or continue doing so. If that is done already, load the result.

    Args:
        data: The dataset.
        out: The model folder. It also gets metrics.csv.
        model: The name of one of ours. Or any module from a history (batch, in_steps, [channel,] *space) to its future
            (batch, out_steps, [channel,] *space), which is trained in place. Or a function that makes one, or that
            function's name as "package.module:factory".
        loss: Names such as "h1+residual", or any function of (prediction, target) in the shape of that future.
        device: Where to train. Under `torchrun` the processes share each batch.
        overwrite: Train again, and replace what the folder holds.
        stop_after: Pause at the end of this epoch.
        after_epoch: Called with the number of each finished epoch, and the model.
        tensorboard: Also write the metrics for TensorBoard.
        settings: The other fields of `Training`, such as `in_steps`, `out_steps` and `epochs`.
    """
    if stop_after is not None and stop_after < 1:
        raise InputError(f"stop_after must be at least 1; got {stop_after}")
    module = model if not isinstance(model, str) or plugins.is_reference(model) else None
    if module is None and model is not None:
        settings["model"] = model
    if loss is not None:
        settings["loss"] = CUSTOM if callable(loss) else loss
    device = torch.device(device)

    with Dataset(data) as dataset, ExitStack() as stack:
        folder = _Folder(Path(out), dataset.path, overwrite)
        revision = cluster.on_leader(folder.revision)
        # It takes a pass over the whole file, which one process makes for all.
        dataset.content.placement = cluster.on_leader(lambda: dataset.content.placement)
        planned = plan(dataset, settings, module, revision)
        functions = loss_functions(planned.settings, loss if callable(loss) else None)
        job = _job_of(dataset, planned, functions, device, revision)
        metrics = stack.enter_context(Metrics(folder.path, tensorboard, overwrite))
        cluster.on_leader(lambda: folder.lock(stack))
        if cluster.on_leader(lambda: folder.is_done(job)):
            logger.info("%s is up to date.", out)
            result = _stored_result(folder.path, planned.model, device)
            if tensorboard or not metrics.path.exists():
                cluster.on_leader(lambda: metrics.write(result.history))
            return result

        if revision == 1 and len(dataset.shape) != 2:  # release 0.1 augmented only in 2-D
            planned = planned._replace(settings=planned.settings.but(augment=False))
        cluster.on_leader(lambda: require_no_gaps(dataset, planned.parts.training + planned.parts.validation))
        loop = Loop(dataset, planned, functions, device)
        progress = folder.resume(job, loop)
        _describe(loop.model, dataset, planned.parts, job, progress)
        _log_start(planned)

        def end_epoch() -> None:
            metrics.write(progress.history)
            if after_epoch is not None:
                after_epoch(len(progress.history), loop.model)

        def checkpoint() -> None:
            save_checkpoint(folder.checkpoint, job.settings, loop.model, loop.optimizer, progress)

        epochs = planned.settings.epochs
        loop.run(progress, min(epochs, stop_after or epochs), checkpoint, end_epoch)
        loop.model.provenance["seconds"] = progress.seconds
        finished = len(progress.history) == epochs
        if finished:
            cluster.on_leader(lambda: folder.finish(loop.model))
            logger.info("Wrote %s.", out)
        else:
            logger.info(
                "Paused after epoch %d. Run the command without --stop-after to continue.", len(progress.history)
            )
        return TrainingResult(loop.model.eval(), progress.history, finished)


class _Folder:
    """The files of one training. Only the leader touches them."""

    def __init__(self, path: Path, data: Path, overwrite: bool) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file; the output of a training is a folder")
        for name in (MODEL_FILE, CHECKPOINT_FILE, METRICS_FILE):
            require_distinct(path / name, data)
        self.path = path
        self.model = path / MODEL_FILE
        self.checkpoint = path / CHECKPOINT_FILE
        self.overwrite = overwrite

    def lock(self, stack: ExitStack) -> None:
        stack.enter_context(exclusive(self.model))

    def revision(self) -> int:
        """Of the defaults under which the work in the folder began."""
        stored = self._stored("checkpoint") or self._stored("model")
        return stored.get("revision", 1) if stored and not self.overwrite else REVISION

    def is_done(self, job: Job) -> bool:
        """Raises if the folder holds another job's work, unless that may be replaced."""
        if not job.is_done(self.model, self._stored("model"), self.overwrite):
            return False
        if job.matches(self._stored("checkpoint")):  # a kill came between saving the model and removing this
            self.checkpoint.unlink()
        return True

    def resume(self, job: Job, loop: Loop) -> Progress:
        """Every process must call this."""

        def read() -> Any:
            if self.overwrite and self.checkpoint.exists() and not job.matches(self._stored("checkpoint")):
                self.checkpoint = replacement_path(self.checkpoint, job.key)  # the other stays until we are done
            resumes = job.can_resume(self.checkpoint, self._stored("checkpoint"), self.overwrite)
            return read_tensors(self.checkpoint, "checkpoint") if resumes else None

        saved = cluster.on_leader(read)
        return Progress() if saved is None else restore(saved[0], saved[1], loop.model, loop.optimizer)

    def finish(self, model: Forecaster) -> None:
        model_files.save(model, self.path, overwrite=True)
        usual = self.path / CHECKPOINT_FILE
        for path in (usual, *unfinished_paths(usual)):
            path.unlink(missing_ok=True)

    def _stored(self, kind: str) -> dict[str, Any] | None:
        return stored_job(self.model if kind == "model" else self.checkpoint, kind, self.overwrite)


def _job_of(data: Dataset, planned: Plan, functions: dict[str, Loss], device: torch.device, revision: int) -> Job:
    for function in functions.values():
        if isinstance(function, nn.Module):
            function.to(device)
    code = code_identity(planned.model, functions, device)
    fingerprint = data.fingerprint if cluster.is_leader() else None  # no other process compares jobs
    job = Job.of(planned.settings, data=fingerprint, revision=revision, **code)
    job.defaults["revision"] = 1
    return job


def _stored_result(folder: Path, untrained: Forecaster, device: torch.device) -> TrainingResult:
    model = as_forecaster(model_files.load(folder, device, untrained if isinstance(untrained, Wrapped) else None))
    return TrainingResult(model, model.provenance["history"])


def _describe(model: Forecaster, data: Dataset, parts: Split, job: Job, progress: Progress) -> None:
    """Give the model the record of its training, from the start, so that a copy that is saved on the way has it."""
    model.source = source_of(data)
    model.provenance = {
        "job": job.settings | {"data": str(job.settings["data"])},
        "history": progress.history,
        "seconds": progress.seconds,
        "physics": physics_of(data),
        **cluster.on_leader(lambda: record_of(data, parts, model.provenance)),
    }
    if isinstance(model, Wrapped):
        model.remember()


def _log_start(planned: Plan) -> None:
    settings, parts, model = planned
    name = type(model.module).__name__ if isinstance(model, Wrapped) else settings.model
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    spans = (parts.training, parts.validation, parts.held_out)
    if parts.in_time:
        unit = "one run split in time, frames"
        counts = [sum(span.stop - span.start for span in part) for part in spans]
    else:
        unit = "trajectories"
        counts = [len(part) for part in spans]
    text = "%s with %.2gM parameters, from %d frames to %d; %s: %d for training, %d for validation, %d held out"
    logger.info(text, name, millions, settings.in_steps, settings.out_steps, unit, *counts)
