"""What training minimises: a sum of losses over a rollout."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fno.data.windows import Window
from fno.evaluation.rollouts import advanced
from fno.losses.fields import BinnedSpectralPowerLoss, FourierLoss, MMDLoss, SobolevLoss, safe_root
from fno.losses.residual import Defects
from fno.models.base import Forecaster
from fno.models.carrying import CarryingSTFNO
from fno.models.scaling import CALIBRATION_BATCHES, Pairs, root_or_one
from fno.settings import CUSTOM, SOBOLEV_ORDERS, Training
from torch_cfd.errors import InputError

FFT_CUTOFF = 0.25
"""The FFT loss drops the modes below this share of the highest."""
SEGMENT_CALLS = 2
"""Multi-step-penalty training restarts the rollout after this many calls."""
FIRST_PENALTY = 0.1
UNCAPTURED_MODELS = (CUSTOM, "node", "mp-node")
"""torchdiffeq reads its times back from the device."""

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
    """The mean over calls t = 1, 2, … of γ^(2t − 2) × the first term + μ × the others.

    Args:
        model: A calibrated model.
        settings: The loss's terms and the rollout.
        windows: Batches of the training data, which give the channels' sizes.
        functions: The user's own terms, by their names in `settings.loss`.
        defects: The solver's part of the term "residual".
        viscosities: That of each sample of the dataset, if they differ.
    """

    unit: Tensor

    def __init__(
        self,
        model: Forecaster,
        settings: Training,
        windows: Pairs,
        functions: Mapping[str, Loss] | None = None,
        defects: Defects | None = None,
        viscosities: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.functions = dict(functions or {})
        self.defects = defects
        self.viscosities = viscosities
        self._bsp = BinnedSpectralPowerLoss(
            eps=settings.bsp_eps,
            shells=settings.bsp_log_shells,
            logarithmic=settings.bsp_log_shells is not None,
            weights=partial(torch.pow, exponent=settings.bsp_power),
        )
        histories = (model.units(history) for history, _ in itertools.islice(windows, CALIBRATION_BATCHES))
        squares = torch.stack([history.double().square().movedim(2, 0).flatten(1).mean(1) for history in histories])
        self.register_buffer("unit", root_or_one(squares.mean(0)).view(-1, *[1] * model.config.ndim).float())

    @property
    def can_be_captured(self) -> bool:
        """Whether it runs only our own code, never waits for a GPU, and depends only on the frames and the calls."""
        reads_more = self.defects is not None or self.viscosities is not None or self.settings.penalty is not None
        return not (reads_more or self.functions or self.settings.model in UNCAPTURED_MODELS)

    def forward(self, history: Tensor, future: Tensor, position: float, windows: Sequence[Window] = ()) -> Tensor:
        """The loss of one batch.

        Args:
            history: (batch, in_steps, channel, *space).
            future: The frames that follow, as far as they are known. Only the residual judges the rest.
            position: The share of the training that is done.
            windows: Where the batch comes from, for the residual.
        """
        settings = self.settings
        calls = settings.calls(position)
        model = self.model.given(None if self.viscosities is None else self.viscosities[[w.row for w in windows]])
        losses = []
        for call in range(calls):
            done = call * settings.out_steps
            target = future[:, done : done + settings.out_steps]
            with torch.autocast(history.device.type, torch.bfloat16, settings.precision == "bfloat16"):
                prediction = model(history) if settings.unroll is None else self._leading(model, history, target)
            if settings.unroll is not None:
                target = target[:, settings.stride - 1 :: settings.stride]
            first, *others = (
                self._residual(history, prediction, windows, done)
                if name == "residual"
                else self._labelled(name, prediction, target)
                for name in settings.terms
            )
            if settings.bsp_balance is not None and target.shape[1]:
                place = settings.terms.index("bsp") - 1
                others[place] = _balanced(others[place], first, prediction, settings.bsp_balance, settings.mu)
            first = settings.discount ** (2 * call) * first
            restarts = (call + 1) % SEGMENT_CALLS == 0 and call + 1 < calls and target.shape == prediction.shape
            if settings.penalty and restarts:
                # The restart u minimises |u − target|² + penalty |u − prediction|², leaving this share of the loss.
                penalty = FIRST_PENALTY * (settings.penalty / FIRST_PENALTY) ** position
                share = penalty / (1 + penalty)
                first = share * first
                prediction = target.lerp(prediction.detach(), share)
            losses.append(first + settings.mu * sum(others))
            history = advanced(history, prediction.detach() if settings.pushforward else prediction)
        return torch.stack(losses).mean()

    @staticmethod
    def _leading(model: Forecaster, history: Tensor, target: Tensor) -> Tensor:
        if not isinstance(model, CarryingSTFNO):
            raise InputError("only a model that carries the field can be unrolled")
        return model.leading_frames(history, target.shape[1])

    def _labelled(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """One term, on those frames (batch, time, channel, *space) that have a target."""
        if not target.shape[1]:
            return prediction.new_zeros(())
        prediction = prediction[:, : target.shape[1]]
        if name in self.functions:
            return call_loss(self.functions[name], prediction, target)
        pair = [self.model.units(frames) for frames in (prediction, target)]
        if name in SCALED_LOSSES:
            return SCALED_LOSSES[name](*((frames / self.unit).flatten(1, 2) for frames in pair))
        if name in SOBOLEV_ORDERS:
            return SobolevLoss(SOBOLEV_ORDERS[name]).forward(*(frames.flatten(1, 2) for frames in pair))
        if self.settings.bsp_eps is not None:  # it is in the data's units
            pair = [prediction, target]
        if self.settings.bsp_eps == 0:  # float32 rounds some faint modes to exactly 0, which would be divided by
            pair = [frames.double() for frames in pair]
        return self._bsp.forward(*(frames.flatten(0, 1) for frames in pair))

    def _residual(self, history: Tensor, prediction: Tensor, windows: Sequence[Window], done: int) -> Tensor:
        """The batch's mean of (Σ_i ‖ω_i − Φ(ω_{i−1})‖²)^½ over the RMS of the data: about the error that it causes."""
        if self.defects is None:
            raise InputError("the residual needs the data's equation")
        frames = torch.cat([history[:, -1:], prediction], 1)
        defects = self.defects(frames, windows, self.settings.in_steps - 1 + done) / self.model.units.deviation
        squares = (defects / self.unit.square().mean().sqrt()).square().flatten(2).mean(2)
        return safe_root(squares.sum(1)).mean()


def _balanced(term: Tensor, first: Tensor, prediction: Tensor, share: float, weight: float) -> Tensor:
    """`term`, scaled down for each sample until `weight` × its gradient is at most `share` of the `first` term's.

    Both gradients are in the `prediction` (batch, ...), so the network's backward pass still runs once.
    """
    if not prediction.requires_grad:
        return term
    (leading,) = torch.autograd.grad(first, prediction, retain_graph=True)
    (gradient,) = torch.autograd.grad(term, prediction, retain_graph=True)
    axes = tuple(range(1, prediction.ndim))
    allowed = share * torch.linalg.vector_norm(leading, dim=axes, keepdim=True, dtype=torch.float64)
    pull = weight * torch.linalg.vector_norm(gradient, dim=axes, keepdim=True, dtype=torch.float64)
    factors = torch.where(pull > allowed, allowed / pull, 1.0).to(gradient)
    slope = (factors * gradient * (prediction - prediction.detach())).sum()  # zero, with the scaled gradient
    return factors.mean() * term.detach() + slope


def call_loss(function: Loss, prediction: Tensor, target: Tensor) -> Tensor:
    """Call a user's loss on frames in the shape that their model takes, with no axis for a single channel.

    Args:
        function: The loss.
        prediction: (batch, time, channel, *space).
        target: The same shape.
    """
    value = function(prediction.squeeze(2), target.squeeze(2))
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"a loss must return a tensor with one number; got {got}")
    if prediction.requires_grad and not value.requires_grad:
        raise InputError("the loss has no gradient in the prediction")
    return value.reshape(())
