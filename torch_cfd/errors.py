"""Errors that the commands report in one line, without a traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ReportedError(Exception):
    """A failure whose message tells the user the cause."""


class InputError(ReportedError, ValueError):
    """An argument, setting or file that cannot be used."""


class BlowUpError(ReportedError, ArithmeticError):
    """A simulation became infinite or NaN.

    Args:
        sample: Its index in the flattened batch.
        time: When it was noticed.
        cfl: The CFL number of the step shortly before.
    """

    def __init__(self, sample: int, time: float, cfl: float) -> None:
        super().__init__(sample, time, cfl)
        self.sample = sample
        self.time = time
        self.cfl = cfl

    def __str__(self) -> str:
        return (
            f"sample {self.sample} blew up by time t = {self.time:.6g}, at a CFL number of {self.cfl:.3g}. "
            "Use a smaller dt or let the solver choose it; if it did choose, the equation itself is unstable."
        )


class ResolutionWarning(UserWarning):
    """A flow has developed scales that its grid cannot hold."""


def explained(error: "ValidationError") -> str:
    """The problems that pydantic's `error` found in some settings, in one line."""
    problems = []
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            problems.append(f"there is no setting {name!r}")
        elif name:
            problems.append(f"{name}: {message[0].lower()}{message[1:]}; got {problem['input']!r}")
        else:
            problems.append(message)
    return "; ".join(problems)
