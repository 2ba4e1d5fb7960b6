"""Fingerprints, overlaps and what a model has seen all follow the content."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from helpers import noise, smooth
from hypothesis import given
from hypothesis import strategies as st

import torch_cfd as cfd
from torch_cfd._support import fingerprints
from torch_cfd.storage import Dataset, seen

GRID = cfd.Grid((16, 12), (2.0, 3.0))


def fingerprint(path, rows=None):
    with Dataset(path) as data:
        return data.fingerprint if rows is None else data.fingerprint_of(rows)


def record(path, rows):
    with Dataset(path) as data:
        return json.loads(json.dumps(seen.record_seen(data, rows)))


def was_seen(path, provenance):
    with Dataset(path) as data:
        return seen.was_seen(data, provenance).tolist()


@given(st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(0, 3), st.integers(0, 3)))
def test_the_least_edit_of_any_value_changes_the_fingerprint(write, tmp_path_factory, index):
    path = write(tmp_path_factory.mktemp("edit") / "a.h5", noise(3, 5, 4, 4))
    edited = shutil.copy(path, path.with_name("b.h5"))
    assert fingerprint(edited) == fingerprint(path)
    with h5py.File(edited, "r+") as file:
        file["vorticity"][index] = np.nextafter(file["vorticity"][index], np.inf)
    assert fingerprint(edited) != fingerprint(path)
    assert (fingerprint(edited, [1]) != fingerprint(path, [1])) == (index[0] == 1)


@pytest.mark.parametrize(("name", "value"), [("length", 2.0), ("viscosity", 0.1), ("consecutive", 1)])
def test_an_edit_of_the_description_changes_the_fingerprint(write, tmp_path, name, value):
    path = write(tmp_path / "a.h5", noise(2, 2, 4, 4))
    before = fingerprint(path)
    with h5py.File(path, "r+") as file:
        file.attrs[name] = value
    assert fingerprint(path) != before


def test_every_byte_of_a_file_or_folder_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "BLOCK_BYTES", 2)
    path = tmp_path / "field.npy"
    found = set()
    for position in range(300):
        path.write_bytes(bytes(position) + b"x" + bytes(299 - position))
        found |= {fingerprints.file_fingerprint(path), fingerprints.file_fingerprint(tmp_path)}
    assert len(found) == 600


def test_gaps_are_read_only_when_asked_for(write, tmp_path):
    frames = noise(3, 3, 4, 4)
    frames[:2, 0] = frames[0, 2, 1, 1] = torch.nan
    frames[2, 1, 0, 0] = torch.inf
    with Dataset(write(tmp_path / "a.h5", frames)) as data:
        assert torch.equal(data.read(0, gaps=True).isnan(), frames[0].isnan())
        assert len(set(data.trajectories)) == 3
        assert data.fingerprint_of([0]) != data.fingerprint_of([1])
        for sample, gaps in ((0, False), (2, True)):
            with pytest.raises(cfd.InputError, match="NaN or infinite"):
                data.read(sample, gaps=gaps)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20)), min_size=1, max_size=12))
def test_shuffled_windows_find_their_places_in_their_runs(write, tmp_path_factory, windows):
    runs = noise(3, 25, 4, 4)
    frames = torch.stack([runs[run, start : start + 5] for run, start in windows])
    with Dataset(write(tmp_path_factory.mktemp("windows") / "a.h5", frames)) as data:
        found = data.content.placement
    for a, (run_a, start_a) in enumerate(windows):
        for b, (run_b, start_b) in enumerate(windows):
            if run_a == run_b and abs(start_a - start_b) < 5:
                assert found.run[a] == found.run[b]
            if found.run[a] == found.run[b]:
                assert (run_a, start_a - start_b) == (run_b, found.start[a] - found.start[b])


def test_runs_that_start_at_rest_and_end_alike_stay_distinct(write, tmp_path):
    frames = smooth(GRID, 4, 6)
    frames[:, 0] = 0
    frames[:, 3:] = frames[0, 5].clone()
    path = write(tmp_path / "a.h5", frames)
    with Dataset(path) as data:
        assert len(set(data.trajectories)) == len(set(data.content.placement.run)) == 4
    assert was_seen(path, record(path, [0, 1])) == [True, True, False, False]


COPIES = {
    "rounded": lambda frames: (frames.float(), None),
    "in other units": lambda frames: (300 + 7 * frames, None),
    "as a velocity": lambda frames: (cfd.velocity(GRID, frames).float(), {"velocity": 2}),
    "on a finer grid": lambda frames: (cfd.Grid((24, 24), GRID.length).resample(frames), None),
    "a later window": lambda frames: (frames[:, 5:], None),
    "an earlier window": lambda frames: (torch.cat([smooth(GRID, 4, 7, seed=1), frames[:, :2]], 1), None),
}


@pytest.mark.parametrize("budget", [1000, 10])
@pytest.mark.parametrize("copy", COPIES)
def test_a_seen_trajectory_is_recognised_in_a_copy(write, tmp_path, monkeypatch, copy, budget):
    monkeypatch.setattr(seen, "MOST_SKETCHES", budget)
    frames = smooth(GRID, 4, 12)
    provenance = record(write(tmp_path / "a.h5", frames, length=GRID.length), [0, 1, 3])
    path = write(tmp_path / "b.h5", *COPIES[copy](frames), length=GRID.length)
    assert was_seen(path, provenance) == [True, True, False, True]
