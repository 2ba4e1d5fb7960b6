"""What training minimises: a sum of losses over a rollout."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from fno.evaluation.rollouts import advanced
from fno.losses.fields import BinnedSpectralPowerLoss, FourierLoss, MMDLoss, SobolevLoss
from fno.models.base import Forecaster
from fno.models.scaling import CALIBRATION_BATCHES
from fno.settings import SOBOLEV_ORDERS, Training

FFT_CUTOFF = 0.25
SEGMENT_CALLS, FIRST_PENALTY = 2, 0.1

Loss = Callable[[Tensor, Tensor], Tensor]
SCALED_LOSSES: dict[str, Loss] = {
    "mse": nn.MSELoss(),
    "fft": FourierLoss(cutoff=FFT_CUTOFF),
    "sobolev": FourierLoss(order=1),
    "relative-fft": FourierLoss(relative=True),
    "relative-sobolev": FourierLoss(order=1, relative=True),
    "mmd": MMDLoss(),
}
"""These see each channel in units of its RMS in the training data, so that μ does not depend on the data's units."""


class Objective(nn.Module):
    """The mean over calls t = 1, 2, … of γ^(2t − 2) × the first term + μ × the others."""

    unit: Tensor

    def __init__(self, model: Forecaster, settings: Training, windows: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.model, self.settings = model, settings
        self.terms = [self._term(name) for name in settings.loss.split("+")]
        squares = [
            history.double().square().movedim(2, 0).flatten(1).mean(1)
            for history, _ in itertools.islice(windows, CALIBRATION_BATCHES)
        ]
        size = torch.stack(squares).mean(0).sqrt().view(-1, *[1] * model.config.ndim)
        self.register_buffer("unit", torch.where(size > 0, size, 1.0).float())

    def forward(self, history: Tensor, future: Tensor, position: float) -> Tensor:
        """`position` is the share of the training that is done."""
        settings, losses = self.settings, []
        calls = settings.rollout if settings.penalty else min(settings.rollout, 1 + int(position * settings.rollout))
        for call, target in enumerate(future.split(settings.out_steps, 1)[:calls]):
            with torch.autocast(history.device.type, torch.bfloat16, settings.precision == "bfloat16"):
                prediction = self.model(history)
            first, *others = (term(prediction, target) for term in self.terms)
            first = settings.discount ** (2 * call) * first
            if settings.penalty and (call + 1) % SEGMENT_CALLS == 0 and call + 1 < calls:
                # The restart u minimises |u − target|² + penalty |u − prediction|², leaving this share of the loss.
                penalty = FIRST_PENALTY * (settings.penalty / FIRST_PENALTY) ** position
                share = penalty / (1 + penalty)
                first, prediction = share * first, target.lerp(prediction.detach(), share)
            losses.append(first + settings.mu * sum(others))
            history = advanced(history, prediction.detach() if settings.pushforward else prediction)
        return torch.stack(losses).mean()

    def _term(self, name: str) -> Loss:
        """A loss on (batch, time, channel, *space)."""
        if name in SCALED_LOSSES:
            return lambda *pair: SCALED_LOSSES[name](*((frames / self.unit).flatten(1, 2) for frames in pair))
        if name in SOBOLEV_ORDERS:
            return lambda *pair: SobolevLoss(SOBOLEV_ORDERS[name])(*(frames.flatten(1, 2) for frames in pair))
        shells, weights = self.settings.bsp_log_shells, partial(torch.pow, exponent=self.settings.bsp_power)
        bsp = BinnedSpectralPowerLoss(self.settings.bsp_eps, shells, shells is not None, weights)
        # A float32 transform rounds some faint modes to exactly 0, which ε = 0 would divide by.
        dtype = torch.float64 if self.settings.bsp_eps == 0 else None
        return lambda *pair: bsp(*(frames.flatten(0, 1).to(dtype) for frames in pair))
