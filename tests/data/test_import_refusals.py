"""Files that cannot be imported get a message that names the cause, and leave nothing behind."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from outside_files import AMPLITUDES, FRAMES, sampled, write_fno, write_well


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        (
            "nsforcing.pt",
            lambda path: torch.save({"x": torch.ones(3, 8, 8), "y": torch.ones(3, 8, 8)}, path),
            "not trajectories",
        ),
        ("trap.pt", lambda path: torch.save({"vorticity": Trap()}, path), "never loaded"),
        ("trap.npy", lambda path: np.save(path, np.array([Trap()])), "not a .npy file"),
        (
            "inf.npy",
            lambda path: np.save(path, np.where(AMPLITUDES > 2.9, np.inf, sampled("w"))),
            "sample 2 of inf.npy holds infinite",
        ),
        ("cut.npy", lambda path: (np.save(path, sampled("w")), os.truncate(path, 999)), "truncated"),
        (
            "cut.mat",
            lambda path: (write_fno(path, sampled("w"), range(FRAMES), 5), os.truncate(path, 999)),
            "truncated",
        ),
        ("empty.pt", lambda path: Path(path).touch(), "empty"),
        ("text.h5", lambda path: Path(path).write_text("hello"), "not a .h5 file"),
        ("d.xlsx", lambda path: Path(path).write_text("1,2"), "not an array file"),
        ("ragged.csv", lambda path: Path(path).write_text("1,5,2\n1,2\n"), "line 2 of ragged.csv has 2 values"),
        ("typo.csv", lambda path: Path(path).write_text("1,5,2\n1,2o,3\n"), "line 2 of typo.csv holds '2o'"),
        ("error.csv", lambda path: Path(path).write_text("#DIV/0!,5,2\n1,2,7\n"), "holds '#DIV/0!'"),
        ("nan.npy", lambda path: np.save(path, np.full((3, 8, 8), np.nan)), "only NaN"),
        ("pairs.npy", lambda path: np.save(path, np.stack([sampled("u")[0], sampled("v")[0]], 1)), "--axes ncxy"),
        ("spectrum.npy", lambda path: np.save(path, np.fft.fft2(sampled("w"))), "is complex"),
        ("psi.npz", lambda path: np.savez(path, psi=sampled("w")), "neither a vorticity nor a whole velocity"),
        ("two.npz", lambda path: np.savez(path, a=sampled("w"), b=sampled("w")), "--variable"),
        ("cube.npz", lambda path: np.savez(path, w=np.ones((8, 8, 8)), t=np.arange(8.0)), "--axes"),
        ("time_last.npy", lambda path: np.save(path, np.ones((16, 16, 5))), "--axes"),
        (
            "walls.hdf5",
            lambda path: write_well(path, np.ones((1, FRAMES, 4, 4, 2)), np.arange(4), np.arange(4), "WALL"),
            "not periodic",
        ),
    ],
)
def test_files_that_cannot_be_imported_say_why(run, name, write, cause):
    write(name)
    assert cause in run("data-gen import --preset forced-turbulence", name, status=1)
    assert not Path("sprung").exists()
    assert not Path("runs/data.h5").exists()
