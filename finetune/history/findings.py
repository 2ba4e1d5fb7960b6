"""What was found out about the known frames."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

Kind = Literal["exact", "resolved", "truncated", "points"]
DESCRIPTIONS: dict[Kind, str] = {
    "exact": "are exact",
    "resolved": "resolve the flow",
    "truncated": "are truncated from a finer flow",
    "points": "are point samples of a finer flow",
}


class Findings(NamedTuple):
    """The known frames of one trajectory, as refinement understood them. `str` gives it in one line.

    Attributes:
        sampling: "exact"; "resolved" for frames that hide no scales but are not exact; "truncated"; or "points".
        grid: The shape of the grid on which the flow was recovered and refined.
        noise: The RMS of the noise, as a share of the frames'.
        missing: The share of the values that are gaps.
        misfit: By how much, relatively, the solver misses each of the last known frames, noise included.
        fitted: The values that `fit` asked for, by name. "forcing" is a factor on the stated forcing.
    """

    sampling: Kind
    grid: tuple[int, ...]
    noise: float = 0.0
    missing: float = 0.0
    misfit: float = 0.0
    fitted: Mapping[str, float] = MappingProxyType({})

    def __str__(self) -> str:
        text = f"the known frames {DESCRIPTIONS[self.sampling]}"
        if self.noise:
            text += f", with {100 * self.noise:.2g}% noise"
        if self.missing:
            text += f", with {100 * self.missing:.3g}% of their values missing"
        text += f"; solved on {' × '.join(map(str, self.grid))}"
        if self.sampling != "exact" and self.misfit:
            text += f", which misses them by {self.misfit:.1e}"
        if self.fitted:
            text += "; fitted " + ", ".join(f"{name} {value:.5g}" for name, value in self.fitted.items())
        return text
