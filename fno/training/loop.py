"""The training loop."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fno.data.windows import Split, TrainingWindows, split
from fno.evaluation.forecasts import forecast_errors
from fno.io import model_files
from fno.io.model_files import CHECKPOINT_FILE, MODEL_FILE
from fno.io.tensor_files import read_tensors
from fno.losses.objective import Objective
from fno.models import Forecaster
from fno.settings import Training
from fno.training.checkpoint import Progress, restore, save_checkpoint, stored_job
from fno.training.recipes import model_for, settings_for
from torch_cfd._support import cluster
from torch_cfd._support.files import changed_settings, exclusive
from torch_cfd.errors import InputError, ReportedError
from torch_cfd.storage import Dataset
from torch_cfd.storage.writer import progress as progress_bar

CHECKPOINT_SECONDS = 120
WARM_UP = 0.15
"""The share of the steps over which the learning rate rises."""


def train(
    data: Path | str,
    out: Path | str,
    *,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    stop_after: int | None = None,
    after_epoch: Callable[[int, Forecaster], None] | None = None,
    **settings: Any,
) -> None:
    """Train a model on a dataset into the folder `out`, or continue doing so.

    `settings` are the fields of `Training`. `stop_after` pauses at the end of that epoch.
    Under `torchrun` the processes share each batch.
    """
    out = Path(out)
    with Dataset(data) as dataset, ExitStack() as stack:
        training = settings_for(dataset, settings)
        job = json.loads(training.model_dump_json()) | {"data": dataset.fingerprint}
        parts = split(dataset, training.validation, training.held_out)
        cluster.on_leader(lambda: stack.enter_context(exclusive(out / MODEL_FILE)))
        if cluster.on_leader(lambda: _is_finished(out, job, overwrite)):
            cluster.say(f"{out} is up to date.")
            return
        run = _Run(dataset, parts, training, torch.device(device))
        saved = cluster.on_leader(lambda: _checkpoint_of(out, job))
        progress = restore(*saved, run.model, run.optimizer) if saved else Progress()
        del saved
        count = sum(parameter.numel() for parameter in run.model.parameters())
        cluster.say(
            f"{training.model} with {count / 1e6:.2g}M parameters; trajectories: {len(parts.training)} for "
            f"training, {len(parts.validation)} for validation, {len(parts.held_out)} held out"
        )

        def checkpoint() -> None:
            if cluster.is_leader():
                save_checkpoint(out / CHECKPOINT_FILE, job, run.model, run.optimizer, progress)

        run.loop(progress, min(training.epochs, stop_after or training.epochs), checkpoint, after_epoch)
        if len(progress.history) < training.epochs:
            cluster.say(
                f"Paused after epoch {len(progress.history)}. Run the command without --stop-after to continue."
            )
            return
        seen = sorted(set(dataset.trajectories.tolist()) - set(dataset.trajectories[parts.held_out].tolist()))
        run.model.provenance = {"job": job, "history": progress.history, "seconds": progress.seconds, "seen": seen}
        cluster.on_leader(lambda: _finish(run.model, out))
        cluster.say(f"Wrote {out}.")


class _Run:
    def __init__(self, data: Dataset, parts: Split, settings: Training, device: torch.device) -> None:
        self.data, self.parts, self.settings, self.device = data, parts, settings, device
        self.windows = TrainingWindows(data, parts.training, settings)
        self.model = model_for(data, settings)
        self.model.calibrate(self.windows)
        self.objective = Objective(self.model, settings, self.windows).to(device)
        self.optimizer = new_optimizer(self.model, settings)

    def loop(
        self,
        progress: Progress,
        last_epoch: int,
        checkpoint: Callable[[], None],
        after_epoch: Callable[[int, Forecaster], None] | None,
    ) -> None:
        per_epoch = self.windows.steps_per_epoch
        objective = nn.parallel.DistributedDataParallel(self.objective) if cluster.size() > 1 else self.objective
        saved_at = clock = time.monotonic()
        with progress_bar("train", per_epoch * self.settings.epochs, progress.step, "step") as bar:
            while progress.step < per_epoch * last_epoch:
                progress.epoch_loss += self._step(objective, progress.step)
                progress.step += 1
                bar.update()
                ended = progress.step % per_epoch == 0
                if ended:
                    record = self._epoch_record(progress)
                    progress.history, progress.epoch_loss = [*progress.history, record], 0.0
                    if cluster.is_leader():
                        bar.write("  ".join(f"{name} {value:.3g}" for name, value in record.items()))
                        if after_epoch:
                            after_epoch(len(progress.history), self.model)
                progress.seconds += -clock + (clock := time.monotonic())
                due = ended or clock - saved_at > CHECKPOINT_SECONDS
                if due and progress.step < per_epoch * self.settings.epochs:
                    checkpoint()
                    saved_at = clock

    def _step(self, objective: nn.Module, step: int) -> float:
        """One update. Returns the loss summed over the whole batch."""
        batch = self.windows.batch(step)
        mine = batch[cluster.rank() :: cluster.size()]
        history, future = (part.to(self.device) for part in self.windows.read(mine or batch[:1]))
        position = (step + 0.5) / (self.windows.steps_per_epoch * self.settings.epochs)
        total = objective(history, future, position) * len(mine)
        # DistributedDataParallel averages over processes, whose shares of a batch may differ.
        update(self.optimizer, total * (cluster.size() / len(batch)), _one_cycle(position), self.settings.clip)
        total = total.detach()
        if cluster.size() > 1:
            torch.distributed.all_reduce(total)
        if not total.isfinite():
            raise ReportedError(f"the loss is not finite at step {step}. Lower --learning-rate, and pass --overwrite.")
        return float(total)

    def _epoch_record(self, progress: Progress) -> dict[str, float]:
        record = {"epoch": len(progress.history) + 1, "loss": progress.epoch_loss / len(self.windows.rows)}
        if self.parts.validation and cluster.is_leader():
            record["validation_error"] = (
                forecast_errors(self.model, self.data, self.parts.validation)["error"].mean().item()
            )
        return record


def new_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        model.parameters(), settings.learning_rate, (0.9, 0.99), weight_decay=settings.weight_decay, fused=True
    )


def update(optimizer: torch.optim.Optimizer, loss: Tensor, rate: float = 1.0, clip: float | None = None) -> None:
    """One step down `loss`, at `rate` times the peak learning rate."""
    optimizer.zero_grad()
    loss.backward()
    (group,) = optimizer.param_groups
    if clip is not None:
        # A relative loss can have gradients whose squares overflow float32.
        norms = torch.stack([torch.linalg.vector_norm(p.grad, dtype=torch.float64) for p in group["params"]])
        nn.utils.clip_grads_with_norm_(group["params"], clip, norms.norm())
    group["lr"] = rate * optimizer.defaults["lr"]
    optimizer.step()


def _one_cycle(position: float) -> float:
    return min(position / WARM_UP, (1 - position) / (1 - WARM_UP))


def _is_finished(out: Path, job: dict[str, Any], overwrite: bool) -> bool:
    """Whether `out` holds this job's model. Raises if it holds another job's work, unless that may be replaced."""
    for path, kind in ((out / MODEL_FILE, "model"), (out / CHECKPOINT_FILE, "checkpoint")):
        try:
            stored = stored_job(path, kind)
        except InputError as error:
            if not overwrite:
                raise InputError(f"{error}. Pass --overwrite to train again.") from None
            path.unlink()
            continue
        if stored == job and kind == "model":
            if _checkpoint_of(out, job):  # a kill came between saving the model and removing this
                (out / CHECKPOINT_FILE).unlink()
            return True
        if stored not in (None, job) and not overwrite:
            raise changed_settings(path, stored or {}, job)
    return False


def _checkpoint_of(out: Path, job: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    path = out / CHECKPOINT_FILE
    return read_tensors(path, "checkpoint") if stored_job(path, "checkpoint") == job else None


def _finish(model: Forecaster, out: Path) -> None:
    model_files.save(model, out, overwrite=True)
    (out / CHECKPOINT_FILE).unlink(missing_ok=True)
