"""Whether known frames are the whole flow, and whether what a sweep leaves unexplained speaks against the equation."""

import math
from typing import NoReturn

import torch
from torch import Tensor

from finetune.history.levels import Level
from finetune.history.observations import FEWEST_TESTS, RECENT_FRAMES, Observations
from finetune.history.parameters import Parameters
from finetune.history.sweeps import Sweep
from finetune.smaller import smallest_grid
from finetune.status import status
from torch_cfd.consistency import FrameCheck
from torch_cfd.equations.base import Equation
from torch_cfd.errors import BlowUpError, InputError
from torch_cfd.grid import rms
from torch_cfd.stated import Stated
from torch_cfd.stepping.reuse import integrator_for
from torch_cfd.stepping.solver import trajectory

EXACT_MISFIT = 1e-6
"""Frames are exact if the solver on their grid misses the last by less. Single precision allows little better."""
CHECK_TOLERANCE = 1e-7
CHECK_TAIL = 0.01
"""The check runs on a smaller grid if both frames have less than this share of its tolerance beyond that."""
RESOLVED_TAIL = 1e-4
"""A lone frame cannot be tested. It counts as exact if its `Grid.tail` is below this."""
STEADY_CHANGE = 1e-2
"""The share of a flow's size that always counts as its change between frames, so that a steady flow can pass."""
EXPLAINED = 1 / 3
"""A number is wrong if refitting it leaves less than this share of the misfit."""
SUSPICIOUS_SHARE = 0.3
"""A number is refitted if its first update should remove this share of the misfit's variance."""
CERTAIN = 100.0
"""The fall in χ² that noise cannot cause: ten standard deviations."""
LIKELY = 16.0
"""Four standard deviations."""
FAVOURED = 36.0
"""A value that lowers χ² by this much goes into the error estimate. The prior alone causes a little less."""
WRONG_WITHOUT_GAIN = 0.03
"""Under noise, a number is wrong if it is `CERTAIN` to be off by this share."""
WRONG_WITH_GAIN = 0.15
"""The same for a sweep with a gain, which lets in noise that more damping would remove."""
ROUNDED = 1e-3
"""A stated number may be off by this share, as people round them."""
REFIT_UPDATES = 6
UNEXPLAINED = {"whole": 1e-2, "partial": 0.1}
"""The lasting large-scale misfit that is refused, as a share of the change between frames: where the frames hold the
whole flow, and where they hide some of it."""
FOLLOWED = 0.8
"""Frames from a converged solve show none of a coarse grid's own error, and frames from that grid show all of it."""
WHITE_RANGE = (0.6, 1.8)
"""Noise in the frames gives innovations with this many times white noise's share of large scales."""
HOPELESS = 0.3
"""A large-scale misfit of this share of the flow is refused, lasting or not."""


def last_step_misfit(flow: Equation, observations: Observations) -> float:
    """By how much the solver on the frames' grid misses the last frame, from the one before.

    It is infinite if those have gaps, and for a lone frame 0 or infinite, as it resolves the flow or not.
    """
    spectra = observations.spectra[-2:]
    if (observations.counts[-2:] < observations.frames[0].numel()).any():
        return math.inf
    start = flow.constrained(flow.grid.retain(spectra[0]))
    if len(spectra) == 1:
        return 0.0 if observations.grid.tail(spectra).max() < RESOLVED_TAIL else math.inf
    earlier, last = observations.times[-2:].tolist()
    small = smallest_grid(flow, flow.grid.retain(spectra), CHECK_TOLERANCE * CHECK_TAIL)
    try:
        with torch.no_grad():
            integrator = integrator_for(flow, start, "etdrk4", compiled=True).relative(small)
            (block,) = trajectory(integrator, small.retain(start), [last], None, earlier, CHECK_TOLERANCE)
    except BlowUpError:
        return math.inf
    difference = observations.grid.retain(block.frames[0]) - spectra[1:]
    return (rms(difference / observations.sizes) / math.sqrt(flow.fields)).item()


def looks_like_noise(sweep: Sweep) -> bool:
    """Whether a sweep's innovations have about as much in their large scales as white noise has."""
    share = _large_scales(sweep).square().mean().item() / sweep.misfit**2
    return bool(WHITE_RANGE[0] < share * 2**sweep.observations.grid.ndim < WHITE_RANGE[1])


def computed_on(coarser: Sweep, finer: Sweep) -> bool:
    """Whether the frames follow the coarser of two grids where those differ, and so were computed on it."""
    if (coarser.gain, coarser.sampling) != (finer.gain, finer.sampling):
        return False
    recent = finer.observations.tests[-RECENT_FRAMES:]
    comparable = finer.observations.comparable
    innovations = comparable(finer.innovations[recent]).double()
    difference = innovations - comparable(coarser.innovations[recent])
    products = innovations * difference
    followed = products.sum() > FOLLOWED * difference.square().sum()
    return bool(followed and products.sum().square() > LIKELY * products.square().sum())


def require_right_numbers(sweep: Sweep, parameters: Parameters, probe: Level, settled: bool) -> dict[str, float]:
    """Refuse a stated number if another value explains the frames much better.

    Args:
        sweep: The best sweep so far.
        parameters: The numbers. Those that were fitted are not examined.
        probe: A cheap level.
        settled: Whether the first state has been fitted. Before that, noise would pass for a lack of damping.

    Returns:
        A value that the frames favour, too slightly to refuse the stated one; or nothing.
    """
    status("checking the equation")
    names = [name for name in parameters.stated.values if name not in parameters.fitted]
    cheap = sweep if sweep.level is probe else sweep.but(level=probe)
    patterns = parameters.sensitivities(cheap, names)
    noisy = settled and sweep.fitted and sweep.gain < 1 and len(sweep.observations.tests) >= FEWEST_TESTS
    if noisy:
        # The fitted first state has absorbed a part of each pattern. A filter from scratch shows how much is left.
        left = parameters.sensitivities(cheap.twin(), names).flatten(1).square().sum(1)
        shares = left * (1 - sweep.observations.missing) / patterns.flatten(1).square().sum(1)
        unabsorbed = shares.nan_to_num(1.0).clamp(1e-2, 1.0).tolist()
    else:
        unabsorbed = [1.0] * len(names)
    updates = [
        parameters.update(sweep, [name], pattern[None], unabsorbed=share)
        for name, pattern, share in zip(names, patterns, unabsorbed)
    ]
    best = max(updates, key=lambda update: update.share)
    stated = parameters.stated

    if best.share > SUSPICIOUS_SHARE and sweep.misfit > EXACT_MISFIT:
        refitted, values = parameters.refit(sweep, list(best.values), probe, REFIT_UPDATES)
        if refitted.misfit < EXPLAINED * sweep.misfit and _departure(stated, values) > ROUNDED:
            _refuse(sweep, stated.describe(values))
    if not noisy or best.chi_squared < FAVOURED:
        return {}
    wrong = WRONG_WITH_GAIN if sweep.gain else WRONG_WITHOUT_GAIN
    if best.chi_squared > CERTAIN and _departure(stated, best.values) > wrong:
        _refuse(sweep, stated.describe(best.values))
    return best.values


def require_explained(sweep: Sweep, flow: Equation, settled: bool) -> None:
    """Refuse a misfit that is neither noise nor the work of hidden scales.

    Noise is new in every frame, and hidden scales disturb the small ones. A wrong term leaves a misfit in the large
    scales that lasts from frame to frame.

    Args:
        sweep: The best sweep so far.
        flow: The equation, on the frames' grid.
        settled: Whether the first state has been fitted. Before that, only a cause that can be named is refused.
    """
    observations = sweep.observations
    whole = sweep.level.grid == flow.grid and sweep.is_clean
    large = _large_scales(sweep)
    products = (large[1:] * large[:-1]).flatten(1).double()
    lasting = products.mean().item() if len(products) else 0.0
    significant = products.sum().square() > LIKELY * products.square().sum() * 2**observations.grid.ndim
    excess = large.square().mean().item() - sweep.misfit**2 / 2**observations.grid.ndim  # over white noise
    allowed = UNEXPLAINED["whole" if whole else "partial"] * _change(sweep)

    if whole:
        wrong = not sweep.misfit <= allowed
    else:
        wrong = bool(significant and lasting > allowed**2) or not excess < HOPELESS**2
    if not wrong:
        return
    pair = observations.frames[-2:].reshape(2, *flow.field_shape)
    verdict = FrameCheck(flow, pair, observations.times[-2:]).verdict()
    if verdict.specific:
        _refuse(sweep, str(verdict.cause))
    if settled:
        _refuse(sweep, "the forcing, the box, the order of the axes or another term of the equation differs")


def _departure(stated: Stated, values: dict[str, float]) -> float:
    """The largest difference between the values and the stated ones, each in its own unit."""
    return max(abs(value - stated.values[name]) / stated.unit(name) for name, value in values.items())


def _large_scales(sweep: Sweep) -> Tensor:
    """The later innovations (time, field, *shape) without the outer half of each axis's modes."""
    observations = sweep.observations
    tests = observations.tests
    innovations = observations.comparable(sweep.innovations[tests[len(tests) // 3 :]])
    inner = observations.grid.resized([max(4, n // 2) for n in observations.grid.shape])
    spectra = inner.retain(observations.grid.to_spectral(innovations))
    return observations.grid.to_physical(spectra) / (1 - observations.missing)


def _change(sweep: Sweep) -> float:
    """The flow's relative change from one frame to the next."""
    observations = sweep.observations
    changes = observations.grid.retain(sweep.states.diff(dim=0)) / observations.sizes
    return (rms(changes).mean() / math.sqrt(changes.shape[1])).nan_to_num(0.0, 0.0).item() + STEADY_CHANGE


def _refuse(sweep: Sweep, cause: str) -> NoReturn:
    raise InputError(
        f"the known frames do not satisfy the stated equation: the solver misses each next frame by {sweep.misfit:.1e} "
        f"of its size. Likely cause: {cause}. Tuning would solve the wrong problem. --fit (fit=) estimates a parameter "
        "or the forcing from the frames, and --no-check (check=False) tunes anyway."
    )
