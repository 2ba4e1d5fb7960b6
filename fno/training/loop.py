"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fno.data.windows import TrainingWindows, Window
from fno.evaluation.scores import forecast_errors
from fno.losses.objective import Loss, Objective
from fno.losses.residual import Defects
from fno.models import Wrapped, seeded
from fno.models.scaling import CALIBRATION_BATCHES
from fno.training.captured import CapturedPasses
from fno.training.checkpoint import Progress
from fno.training.recipes import Plan
from fno.training.updates import descend, find_gradients, new_optimizer, one_cycle
from torch_cfd._support import cluster
from torch_cfd._support.progress import progress as progress_bar
from torch_cfd.errors import ReportedError
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120


class _Share(NamedTuple):
    """One process's part of the batch of a `step`. With no share it still takes part, with the `weight` 0."""

    step: int
    windows: list[Window]
    weight: int
    batch_size: int
    history: Tensor
    future: Tensor


class Loop:
    """One model's updates on one dataset. Under `torchrun` the processes share each batch.

    Args:
        data: The dataset.
        plan: The settings, the split and the untrained model.
        functions: The user's own terms of the loss.
        device: Where to train.
    """

    def __init__(self, data: Dataset, plan: Plan, functions: Mapping[str, Loss], device: torch.device) -> None:
        self.data = data
        self.settings, self.parts, self.model = plan
        self.device = device
        self.is_custom = isinstance(self.model, Wrapped)
        defects = Defects(data) if "residual" in self.settings.terms else None
        if defects is not None and defects.timed:  # a symmetry would take a window to another forcing than its own
            self.settings = self.settings.but(augment=False)
        self.windows = TrainingWindows(data, self.parts.training, self.settings, self._dtype())
        viscosities = data.viscosities(range(data.samples))
        self._calibrate(viscosities)
        self.objective = Objective(self.model, self.settings, self.windows, functions, defects, viscosities).to(device)
        self.optimizer = new_optimizer(self.model, self.settings)
        self.steps = self.windows.steps_per_epoch * self.settings.epochs
        self._next: _Share | None = None
        self._captured = None
        if torch.empty(0, device=device).is_cuda and cluster.size() == 1 and self.objective.can_be_captured:
            self._captured = CapturedPasses(self.optimizer.param_groups[0]["params"], device)

    def run(
        self, progress: Progress, last_epoch: int, checkpoint: Callable[[], None], after_epoch: Callable[[], None]
    ) -> None:
        """Train on from where `progress` stands, and keep it up to date.

        Args:
            progress: How far the training has come.
            last_epoch: Stop at the end of this one.
            checkpoint: Called on the leader when the state should be saved.
            after_epoch: Called on the leader at the end of each epoch.
        """
        per_epoch = self.windows.steps_per_epoch
        objective: nn.Module = self.objective.train()
        if cluster.size() > 1:
            leaves_some_out = self.is_custom or self.settings.unroll is not None  # unrolling skips the last layer
            objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=leaves_some_out)
        clock = time.monotonic()
        saved_at = clock
        with progress_bar("train", self.steps, progress.step, "step") as bar:
            while progress.step < per_epoch * last_epoch:
                progress.epoch_loss += self._step(objective, progress.step)
                progress.step += 1
                bar.update()
                epoch_ended = progress.step % per_epoch == 0
                if epoch_ended:
                    self._end_epoch(progress)
                    if cluster.is_leader():
                        after_epoch()
                now = time.monotonic()
                progress.seconds += now - clock
                clock = now
                is_due = epoch_ended or now - saved_at > CHECKPOINT_SECONDS
                if is_due and progress.step < self.steps and cluster.is_leader():
                    checkpoint()
                    saved_at = now

    def _calibrate(self, viscosities: Tensor | None) -> None:
        """Fit the model's units to the first batches, each window at its own viscosity."""
        steps = range(min(CALIBRATION_BATCHES, self.windows.steps_per_epoch))
        rows = [window.row for step in steps for window in self.windows.batch(step)]
        self.model.given(None if viscosities is None else viscosities[rows]).calibrate(self.windows)

    def _dtype(self) -> torch.dtype:
        """Of the batches. A model that subtracts the means must do so before float32 rounds the rest away."""
        if self.is_custom:
            weight = next(self.model.parameters(), torch.zeros(()))
            return torch.promote_types(weight.dtype.to_real(), torch.float32)
        return getattr(torch, self.data.dtype) if self.model.config.standardised else torch.float32

    def _step(self, objective: nn.Module, step: int) -> float:
        """One update. Returns the loss summed over the whole batch."""
        share = self._next if self._next is not None and self._next.step == step else self._share(step)
        position = (step + 0.5) / self.steps

        def passes(history: Tensor, future: Tensor) -> Tensor:
            total: Tensor = objective(history, future, position, share.windows) * share.weight
            # DistributedDataParallel averages over processes, whose shares of a batch may differ.
            find_gradients(self.optimizer, total * (cluster.size() / share.batch_size), self.settings.clip)
            return total.detach()

        frames = (share.history.to(self.device), share.future.to(self.device))
        with self._random_numbers(step):
            if self._captured is None:
                total = passes(*frames)
            else:
                total = self._captured.run(passes, self.settings.calls(position), *frames)
        if step + 1 < self.steps:
            self._next = self._share(step + 1)  # a GPU works meanwhile
        descend(self.optimizer, one_cycle(position))
        if cluster.size() > 1:
            torch.distributed.all_reduce(total)
        loss = float(total)
        if not math.isfinite(loss):
            raise ReportedError(f"the loss is not finite at step {step}. Lower --learning-rate, and pass --overwrite.")
        return loss

    def _share(self, step: int) -> _Share:
        batch = self.windows.batch(step)
        mine = batch[cluster.rank() :: cluster.size()]
        shown = mine or batch[:1]
        return _Share(step, shown, len(mine), len(batch), *self.windows.read(shown))

    def _random_numbers(self, step: int) -> AbstractContextManager[None]:
        """A user's code may draw some, as dropout does. They follow from the step, so that a resumed run is equal."""
        if not (self.is_custom or self.objective.functions):
            return nullcontext()
        seed = np.random.default_rng([self.settings.seed, step, cluster.rank(), 2]).integers(2**62)
        return seeded(int(seed), self.device)

    def _end_epoch(self, progress: Progress) -> None:
        record = {"epoch": len(progress.history) + 1, "loss": progress.epoch_loss / self.windows.per_epoch}
        spans = self.parts.validation
        has_labels = bool(spans) and spans[0].stop - spans[0].start > self.settings.in_steps
        if has_labels and cluster.is_leader():
            errors = forecast_errors(self.model, self.data, [span.row for span in spans], spans[0].start)
            record["validation_error"] = errors["error"].mean().item()
        progress.history.append(record)
        progress.epoch_loss = 0.0
        metrics = "".join(f"  {name} {value:.3g}" for name, value in record.items() if name != "epoch")
        logger.info("epoch %d%s", record["epoch"], metrics)
