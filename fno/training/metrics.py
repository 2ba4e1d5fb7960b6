"""Each epoch's metrics, as a CSV file and for TensorBoard."""

import csv
from pathlib import Path
from typing import Any, Self

from torch_cfd._support.files import replacing, require_writable
from torch_cfd.errors import InputError

METRICS_FILE = "metrics.csv"
TENSORBOARD_FOLDER = "tensorboard"
HEADER_START = b"epoch,loss"


class Metrics:
    """Writes a training's history into its model folder. Use it in a `with` block.

    Args:
        folder: The model folder.
        tensorboard: Also write event files, in its subfolder tensorboard.
        overwrite: Replace a metrics.csv that training did not write.
    """

    def __init__(self, folder: Path, tensorboard: bool, overwrite: bool) -> None:
        self.path = folder / METRICS_FILE
        is_ours = self.path.is_file() and self.path.read_bytes().startswith(HEADER_START)
        require_writable(self.path, overwrite or is_ours)
        self._writer_class = _summary_writer() if tensorboard else None
        self._writer: Any = None
        self._shown = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def write(self, history: list[dict[str, float]]) -> None:
        """Bring the files up to date.

        Args:
            history: The metrics of every epoch so far, those before a restart included.
        """
        with replacing(self.path, locked=True) as temporary, temporary.open("w", newline="") as file:
            table = csv.DictWriter(file, list({name: None for record in history for name in record}))
            table.writeheader()
            table.writerows(history)
        if self._writer_class is None:
            return
        if self._writer is None:  # the purge hides what an earlier start or another training wrote
            self._writer = self._writer_class(self.path.with_name(TENSORBOARD_FOLDER), purge_step=1)
        for record in history[self._shown :]:
            for name in record.keys() - {"epoch"}:
                self._writer.add_scalar(name, record[name], record["epoch"])
        self._shown = len(history)
        self._writer.flush()


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("--tensorboard needs the package tensorboard: pip install tensorboard") from None
    return SummaryWriter
