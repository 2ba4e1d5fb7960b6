"""The base of every settings class, and the types that several share. It loads no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value,)


Listed = BeforeValidator(_listed)
Sizes = Annotated[tuple[Annotated[int, Field(ge=4)], ...], Listed]
StepperName = Literal["etdrk4", "rk2-cn", "rk4-cn", "euler-cn"]
Tolerance = Annotated[float, Field(gt=0, lt=1)]


class Settings(BaseModel):
    """Values that are checked when they are made, and never change."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def but(self, **changes: Any) -> Self:
        """A checked copy with other values."""
        return self.model_validate({**dict(self), **changes})

    @classmethod
    def part_of(cls, values: Any) -> Self:
        """These settings, picked from `values`: a mapping, or wider settings."""
        return cls.model_validate({name: value for name, value in dict(values).items() if name in cls.model_fields})
