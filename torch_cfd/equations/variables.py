"""An equation's named fields, and the quantities that it reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from torch_cfd.errors import InputError

Kind = Literal["scalar", "pseudoscalar", "vorticity", "vector", "velocity"]
VECTOR_KINDS = ("vector", "velocity")
MOMENTUM_KINDS = ("vorticity", "velocity")
"""The kinds that a body force acts on, and whose speed limits the step."""


@dataclass(frozen=True)
class Variable:
    """A named unknown of an equation, which takes one or more places on the field axis.

    Attributes:
        name: What datasets and plots call it.
        kind: A "vector" turns with the box, and a "pseudoscalar" changes sign in a mirror. A "velocity" is a
            vector, and a "vorticity" a 2-D pseudoscalar, that also carries the flow.
        components: The length of its component axis, or 0 if it has none.
        passive: Whether it is carried along without acting on the others.
    """

    name: str
    kind: Kind = "scalar"
    components: int = 0
    passive: bool = False

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise InputError(f"the kind of {self.name!r} must be one of {', '.join(get_args(Kind))}; got {self.kind!r}")
        if not self.name.isidentifier() or self.components < 0:
            raise InputError(f"a variable needs a one-word name and 0 or more components; got {self}")

    @property
    def size(self) -> int:
        """How many places it takes on the field axis."""
        return max(self.components, 1)


Weights = Mapping[int | tuple[int, int], Tensor | float]
"""The weight of |ûᵢ|² by a field's index i, and of Re(ûᵢ* ûⱼ) by a pair (i, j)."""


@dataclass(frozen=True)
class Quantity:
    """A number that an equation reports for each field. Give either `weights` or `function`.

    Attributes:
        weights: For a quadratic quantity ½ Σ_k Σᵢⱼ wᵢⱼ Re(ûᵢ* ûⱼ), a function from |k|² to its `Weights`. Such a
            quantity also has a spectrum and a flux. An infinite weight, as 1/|k|² at k = 0, counts as 0.
        function: For any other, a torch function from the fields (..., *field_shape) to (...).
        conserved: Whether it stays constant without forcing and dissipation.
    """

    weights: Callable[[Tensor], Weights] | None = None
    function: Callable[[Tensor], Tensor] | None = None
    conserved: bool = False

    def __post_init__(self) -> None:
        if (self.weights is None) == (self.function is None):
            raise InputError("a Quantity needs either `weights` or `function`")
