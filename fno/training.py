"""The training loop."""

import json
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fno import model_files
from fno.checkpoint import Progress, restore, save_checkpoint, stored_job
from fno.evaluation import forecast_errors
from fno.losses import SOBOLEV_ORDERS, SobolevLoss
from fno.model_files import CHECKPOINT_FILE, MODEL_FILE
from fno.models import Forecaster, build
from fno.settings import RECIPES, Architecture, ModelConfig, Training
from fno.tensor_files import read_tensors
from fno.windows import Split, TrainingWindows, split
from torch_cfd import cluster
from torch_cfd.errors import InputError, ReportedError
from torch_cfd.files import changed_settings, exclusive
from torch_cfd.grid import Grid
from torch_cfd.memory import require_memory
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


def settings_for(data: Dataset, settings: dict[str, Any]) -> Training:
    """The given settings, over the defaults of the dataset's preset, with a window that fits its trajectories."""
    if len(data.shape) != 2:
        raise InputError(f"the models take 2-D fields, and {data.path} is {len(data.shape)}-D")
    training, frames = Training(**RECIPES.get(data.attributes.get("preset", ""), {}) | settings), len(data.times)
    if "in_steps" not in settings:
        room = frames - training.out_steps if "out_steps" in settings else frames // 2
        training = training.but(in_steps=max(1, min(training.in_steps, room)))
    if "out_steps" not in settings:
        training = training.but(out_steps=max(1, min(training.out_steps, frames - training.in_steps)))
    if training.in_steps + training.out_steps > frames:
        raise InputError(
            f"{training.in_steps} frames in and {training.out_steps} out do not fit the {frames} of {data.path}"
        )
    return training


def model_for(data: Dataset, training: Training) -> Forecaster:
    """A new model. Its positional encoding is the forcing, or waves across the box where no equation is known."""
    encoding = data.source
    if data.physics is None:
        angles = torch.broadcast_tensors(*Grid(data.shape).coordinates())
        encoding = torch.stack([wave(angle) for angle in angles for wave in (torch.cos, torch.sin)])
    encoding = None if encoding is None else encoding.reshape(-1, *data.shape)
    config = ModelConfig(
        **dict(Architecture.part_of(training)),
        channels=data.channels,
        spacing=data.spacing,
        length=(data.length[0], data.length[1]),
        divergence_free=data.physics is not None and "velocity" in data.fields,
        encoding_channels=0 if encoding is None else len(encoding),
    )
    weights = 4 * config.layers * config.modes**2 * 2 * config.time_modes * config.width**2
    activations = (
        training.batch_size * config.layers * math.prod(config.latent_shape) * config.latent_steps * config.width
    )
    require_memory(4 * (5 * weights + 6 * activations), "training a model of this size")
    return build(config, training.seed, encoding)


class _Run:
    def __init__(self, data: Dataset, parts: Split, settings: Training, device: torch.device) -> None:
        self.data, self.parts, self.settings, self.device = data, parts, settings, device
        self.windows = TrainingWindows(data, parts.training, settings)
        self.model = model_for(data, settings)
        self.model.calibrate(
            self.windows.read(step, self.windows.batch_rows(step)) for step in range(self.windows.steps_per_epoch)
        )
        self.model.to(device)
        self.loss = SobolevLoss(SOBOLEV_ORDERS[settings.loss])
        self.optimizer = new_optimizer(self.model, settings)

    def loop(
        self,
        progress: Progress,
        last_epoch: int,
        checkpoint: Callable[[], None],
        after_epoch: Callable[[int, Forecaster], None] | None,
    ) -> None:
        per_epoch = self.windows.steps_per_epoch
        network = nn.parallel.DistributedDataParallel(self.model) if cluster.size() > 1 else self.model
        saved_at = clock = time.monotonic()
        with progress_bar("train", per_epoch * self.settings.epochs, progress.step, "step") as bar:
            while progress.step < per_epoch * last_epoch:
                progress.epoch_loss += self._step(network, progress.step)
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
                if (
                    ended or clock - saved_at > CHECKPOINT_SECONDS
                ) and progress.step < per_epoch * self.settings.epochs:
                    checkpoint()
                    saved_at = clock

    def _step(self, network: nn.Module, step: int) -> float:
        """One update. Returns the loss summed over the whole batch."""
        rows = self.windows.batch_rows(step)
        mine = rows[cluster.rank() :: cluster.size()]
        history, future = (part.to(self.device) for part in self.windows.read(step, mine or rows[:1]))
        rate = _one_cycle((step + 0.5) / (self.windows.steps_per_epoch * self.settings.epochs))
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * rate
        # DistributedDataParallel averages over processes, whose shares of a batch may differ.
        total = update(
            network, self.optimizer, self.loss, history, future, len(mine) * cluster.size() / len(rows)
        ) * len(mine)
        if cluster.size() > 1:
            torch.distributed.all_reduce(total)
        if not total.isfinite():
            raise ReportedError(f"the loss is not finite at step {step}. Lower --learning-rate, and pass --overwrite.")
        return total.item()

    def _epoch_record(self, progress: Progress) -> dict[str, float]:
        record = {"epoch": len(progress.history) + 1, "loss": progress.epoch_loss / len(self.parts.training)}
        if self.parts.validation and cluster.is_leader():
            record["validation_error"] = (
                forecast_errors(self.model, self.data, self.parts.validation)["error"].mean().item()
            )
        return record


def new_optimizer(model: nn.Module, settings: Training) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        model.parameters(), settings.learning_rate, (0.9, 0.99), weight_decay=settings.weight_decay, fused=True
    )


def update(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: nn.Module,
    history: Tensor,
    future: Tensor,
    weight: float = 1.0,
) -> Tensor:
    """One step of the optimiser on `weight` × the loss, which is returned unweighted."""
    optimizer.zero_grad()
    value: Tensor = loss(network(history).flatten(1, 2), future.flatten(1, 2))
    (weight * value).backward()
    optimizer.step()
    return value.detach()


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
