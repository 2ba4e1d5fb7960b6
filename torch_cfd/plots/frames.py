"""One trajectory to draw, whether it lies in memory or in a file."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torch_cfd.equations.base import Equation
from torch_cfd.equations.variables import Variable
from torch_cfd.errors import InputError
from torch_cfd.grid import Grid
from torch_cfd.storage import Dataset

logger = logging.getLogger(__name__)

Subject = Equation | Dataset | Path | str
Values = Tensor | np.ndarray | None
Times = Sequence[float] | Tensor | np.ndarray | None


class NoWholeFrame(InputError):
    """A figure cannot be drawn, since every frame has gaps."""


@dataclass
class Frames:
    """A trajectory whose frames are read only when they are drawn.

    Args:
        flow: Its equation.
        times: (time,).
        read: From a frame's index to the frame.
        time_label: What the times are.
    """

    flow: Equation
    times: np.ndarray
    read: Callable[[int], Tensor]
    time_label: str = "$t$"

    def spread(self, most: int) -> Iterator[tuple[float, Tensor]]:
        """Up to `most` frames, evenly spread, with their times."""
        for index in self._indices(most):
            yield float(self.times[index]), self.read(index)

    def spread_whole(self, most: int) -> Iterator[tuple[float, Tensor]]:
        """`spread`, in which a frame with gaps gives way to the next whole one.

        Raises:
            NoWholeFrame: Every frame has gaps.
        """
        found = False
        for first, stop in itertools.pairwise([*self._indices(most), len(self.times)]):
            for index in range(first, stop):
                frame = self.read(index)
                if not frame.isnan().any():
                    found = True
                    yield float(self.times[index]), frame
                    break
        if not found:
            raise NoWholeFrame("spectra and series need a frame without gaps, and this trajectory has none")

    def title(self, time: float) -> str:
        """What to call the frame at `time`."""
        return f"{self.time_label} = {time:.4g}"

    def _indices(self, most: int) -> list[int]:
        count = len(self.times)
        return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


@contextmanager
def opened(subject: Subject, values: Values, times: Times, sample: int) -> Iterator[Frames]:
    """The trajectory that the arguments of `plots.fields` name."""
    if isinstance(subject, Equation):
        yield _in_memory(subject, values, times, sample)
        return
    if values is not None or times is not None:
        raise InputError("a dataset brings its own frames and times; choose a trajectory with sample=")
    with ExitStack() as stack:
        data = subject if isinstance(subject, Dataset) else stack.enter_context(Dataset(subject, allow_unfinished=True))
        yield stored(data, sample)


def stored(data: Dataset, sample: int) -> Frames:
    """The frames that `data` holds so far of the row `sample`."""
    if not 0 <= sample < data.samples or not data.frames_written[sample]:
        raise InputError(f"{data.path} has no frames of sample {sample}")
    times = data.times[: data.frames_written[sample]]

    def read(index: int) -> Tensor:
        return data.read(sample, index, index + 1, gaps=True)[0]

    return Frames(_equation_of(data, sample), times, read)


def _in_memory(flow: Equation, values: Values, times: Times, sample: int) -> Frames:
    if values is None:
        raise InputError("an equation needs the frames to draw, as `solve` returns them")
    tensor = torch.as_tensor(values).detach()
    shape = flow.field_shape
    if tensor.shape[-len(shape) :] != shape or not tensor.numel():
        raise InputError(f"the frames have shape {tuple(tensor.shape)}, which must end in {shape}")
    if tensor.ndim == len(shape):
        tensor = tensor[None]
    batch_shape = tensor.shape[: -len(shape) - 1]
    trajectories = tensor.reshape(-1, *tensor.shape[len(batch_shape) :])
    if not 0 <= sample < len(trajectories):
        raise InputError(f"there is no sample {sample} among {len(trajectories)}")
    frames = trajectories[sample].cpu()
    if batch_shape:
        flow = flow.select(sample, batch_shape)
    if times is None:
        return Frames(flow, np.arange(len(frames)), frames.__getitem__, "frame")
    stated = torch.as_tensor(times, dtype=torch.float64).reshape(-1)
    if len(stated) != len(frames):
        raise InputError(f"there are {len(stated)} times for {len(frames)} frames")
    return Frames(flow, np.array(stated.tolist()), frames.__getitem__)


def _equation_of(data: Dataset, sample: int) -> Equation:
    """The file's equation, or else a stand-in that knows only the names of its variables."""
    if data.physics is not None:
        if _holds_every_mode(data):
            with suppress(InputError):  # figures do without a forcing that is code
                return data.equation(sample)
        try:
            return data.equation(sample, forcing="none", parameters={"forcing": None})
        except InputError as error:
            logger.warning("drawing the plain fields, since %s", error)
    return _Unstated(Grid(data.shape, data.length), data.fields)


def _holds_every_mode(data: Dataset) -> bool:
    """Only then do the frames give the force on an obstacle, which lies in the finest modes."""
    computed = np.atleast_1d(data.attributes.get("grid", data.shape))
    return bool((computed <= np.array(data.shape)).all())


@dataclass(eq=False)
class _Unstated(Equation):
    grid: Grid
    components: dict[str, int]

    @property
    def unknowns(self) -> list[Variable]:
        return [Variable(name, components=count) for name, count in self.components.items()]
