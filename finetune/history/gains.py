"""How much of each frame to believe: the gain of a sweep, which also measures the frames' noise."""

from finetune.history.checks import looks_like_noise
from finetune.history.observations import RECENT_FRAMES
from finetune.history.sweeps import Sweep

GAINS = (1.0, 0.6, 0.35, 0.2, 0.1, 0.0)
BETTER = 0.998
"""Another gain, or another sampling, must lower the misfit below this share."""
ROUNDING_MISFIT = 1e-5
"""A misfit below this is not searched for noise."""
STILL_FALLING = 0.7
"""A misfit that falls to this share over the last frames comes from the hidden scales, and not from noise."""


def with_best_gain(sweep: Sweep, noise: float | None) -> Sweep:
    """The sweep with the gain that misses the frames least.

    Args:
        sweep: The search starts at its gain.
        noise: The frames' relative noise, if it is stated. It then gives the gain.
    """
    if noise == 0 or (noise is None and sweep.misfit < ROUNDING_MISFIT):
        return sweep
    if noise is not None:
        wanted = 1 - (noise / max(sweep.misfit, noise)) ** 2
        return sweep.but(gain=min(GAINS, key=lambda gain: abs(gain - wanted)))
    if len(sweep.observations.tests) == 1:  # its misfit is the same for every gain
        return sweep.but(gain=GAINS[1] if looks_like_noise(sweep) else 1.0)

    position = GAINS.index(sweep.gain)
    best = sweep
    for gain in GAINS[position + 1 :]:
        # Noise that soon dies away hardly shows in the misfit. So once a state is fitted, a draw goes to less gain.
        wins_a_draw = best.fitted and not best.is_clean
        trial = best.but(gain=gain)
        if not trial.misfit < best.misfit * (1 / BETTER if wins_a_draw else BETTER):
            break
        best = trial
    if best is not sweep:
        return best
    for gain in reversed(GAINS[:position]):
        trial = best.but(gain=gain)
        if not trial.misfit < BETTER * best.misfit:
            break
        best = trial
    return best


def gain_after_fit(gain: float) -> float:
    """The gain to fit with. A fitted first state needs less help from noisy frames than a guessed one."""
    return gain if gain in (GAINS[0], GAINS[-1]) else GAINS[GAINS.index(gain) + 1]


def is_still_falling(sweep: Sweep) -> bool:
    """Whether the misfit is still shrinking from frame to frame, which noise would not let it."""
    misfits = sweep.observations.misfits(sweep.innovations)[sweep.observations.tests]
    return len(misfits) > RECENT_FRAMES and bool(misfits[-1] < STILL_FALLING * misfits[-RECENT_FRAMES - 1])
