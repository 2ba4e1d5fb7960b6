"""Reruns, replacement, links, locks and limits."""

import errno
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from helpers import noise
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import torch_cfd as cfd
from torch_cfd._support import files, memory
from torch_cfd._support.jobs import Job
from torch_cfd.storage import Blueprint, Dataset, Piece, fill, require_room

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def job(path, value, samples=3, fail_at=None, extra=None, **options):
    """Fill a dataset with one value, and return the rows that were computed."""
    blueprint = Blueprint({"value": value, "samples": samples}, {"u": 0}, range(samples), [0, 1], [4], [1], "float64")
    blueprint.extensible = "samples"
    if extra:
        blueprint.add(extra, ("sample",))
    computed = []

    def compute(rows):
        if rows == [fail_at]:
            raise cfd.BlowUpError(fail_at, 0, 0)
        computed.extend(rows)
        yield Piece(rows, 0, {"u": np.full((1, 2, 4), value)} | ({extra: np.ones(1)} if extra else {}))

    fill(path, blueprint, compute, 1, "", **options)
    return computed


def failing_job(path, value, fail_at=1, **options):
    with pytest.raises(cfd.BlowUpError):
        job(path, value, fail_at=fail_at, **options)


def value_in(path):
    with Dataset(path, allow_unfinished=True) as data:
        return data.read(0)[0, 0].item()


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out[1].h5"


def test_overwrite_forces_the_work_and_still_resumes(out):
    assert job(out, 1) == [0, 1, 2]
    assert job(out, 1) == []
    failing_job(out, 1, overwrite=True)
    assert job(out, 1, overwrite=True) == [1, 2]
    with pytest.raises(cfd.InputError, match="value was 1 and is now 2"):
        job(out, 2)


@pytest.mark.parametrize(("winner", "rows"), [(1, [2]), (3, [1, 2]), (4, [0, 1, 2])])
def test_unfinished_frames_stay_until_a_replacement_is_whole(out, winner, rows):
    failing_job(out, 1, fail_at=2)
    failing_job(out, 2, fail_at=0, overwrite=True)
    failing_job(out, 3, overwrite=True)
    assert value_in(out) == 1
    assert job(out, winner, overwrite=True) == rows
    assert value_in(out) == winner
    assert visible(out.parent) == [out.name]


def test_a_failed_replacement_does_not_block_the_first_job(out):
    failing_job(out, 1)
    failing_job(out, 2, overwrite=True)
    assert job(out, 1) == [1, 2]


def test_an_unfinished_run_extends(out):
    failing_job(out, 1)
    assert job(out, 1, samples=4, extend=True) == [1, 2, 3]
    assert visible(out.parent) == [out.name]


def test_a_job_begun_with_fewer_variables_resumes(out):
    failing_job(out, 1)
    assert job(out, 1, extra="score") == [1, 2]
    with h5py.File(out) as file:
        np.testing.assert_array_equal(file["score"][:], [np.nan, 1, 1])


def test_a_new_setting_at_its_default_is_the_same_job():
    class Settings(BaseModel):
        old: tuple[int, ...] = (1,)
        new: float = 0.5

    stored = {"old": [2], "command": "a"}
    assert Job.of(Settings(old=(2,)), command="a").matches(stored)
    assert Job.of(Settings(old=(2,), new=1), command="a").differences(stored) == {"new": (0.5, 1)}
    assert not Job.of(Settings()).matches({})


@on_linux
def test_links_are_written_through(out, tmp_path):
    target = tmp_path / "scratch" / "real"
    out.symlink_to(target)
    failing_job(out, 1)
    assert visible(target.parent) == ["real.partial"]
    assert value_in(out) == 1
    assert job(out, 1) == [1, 2]
    job(out, 2, overwrite=True)
    assert value_in(target) == 2
    with files.replacing(out) as temporary:
        assert temporary.suffix == ".h5"
        temporary.write_text("new")
    assert out.is_symlink()
    assert target.read_text() == "new"


@on_linux
@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("a.h5", "a.h5"),
        ("a.h5", "a.h5.partial"),
        ("a.h5.partial", "a.h5"),
        ("link", "a.h5.partial"),
        ("a.h5.partial", "link"),
    ],
)
def test_an_input_is_never_the_output(tmp_path, output, source):
    (tmp_path / "a.h5.partial").touch()
    (tmp_path / "link").symlink_to("a.h5")
    with pytest.raises(cfd.InputError, match="is an input"):
        files.require_distinct(tmp_path / output, tmp_path / source)


@on_linux
def test_a_pipe_or_an_unfinished_file_is_no_output(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "ordinary file"), ("a.h5.partial", "unfinished")):
        with pytest.raises(cfd.InputError, match=cause):
            job(tmp_path / name, 1, overwrite=True)


def test_a_staged_folder_changes_only_with_its_whole_dataset(out, tmp_path):
    folder = tmp_path / "layers"
    folder.mkdir()
    for name in ("0.layer", "1.layer", "notes.txt"):
        (folder / name).write_text("old")
    layers = files.StagedFolder(folder, "*.layer", "key")
    layers.staging.mkdir()
    (layers.staging / "0.layer").write_text("new")
    failing_job(out, 1, when_whole=layers.publish)
    assert [path.read_text() for path in folder.iterdir()] == ["old"] * 3
    job(out, 1, when_whole=layers.publish)
    layers.publish()
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"0.layer": "new", "notes.txt": "old"}
    assert not list(tmp_path.glob(".layers*"))


@on_linux
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_live_lock_holds_and_one_from_a_dead_node_lapses(out, monkeypatch, code):
    def no_flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(files, "LOCK_WAIT_SECONDS", 0.3)
    with files.exclusive(out):
        lease = out.with_name(f".{out.name}.lease")
        marker = lease.read_text()
        with pytest.raises(cfd.InputError, match="another process"):
            job(out, 1)
    assert os.uname().nodename in marker
    lease.write_text(marker.replace(os.uname().nodename, "another-node"))
    assert job(out, 1) == [0, 1, 2]


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/docker/id", "memory/memory.limit_in_bytes")],
)
def test_work_over_a_cgroup_limit_is_refused(tmp_path, monkeypatch, membership, limit_file):
    (tmp_path / "own").write_text(membership + "\n")
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("100000000\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_fixed_limits", memory._fixed_limits.__wrapped__)
    memory.require_memory(9e7, "this")
    with pytest.raises(cfd.InputError, match=r"0\.2 GB .* cgroup limit is 0\.1 GB"):
        memory.require_memory(2e8, "this")


@on_linux
def test_work_over_a_ulimit_is_refused():
    script = """
import psutil, resource
from torch_cfd._support.memory import require_memory
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, -1))
require_memory(5e7, "little")
require_memory(2e8, "much")
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "much needs about 0.2 GB of memory, and `ulimit -v` leaves" in printed


def test_an_output_beyond_the_disk_is_refused_before_anything_is_made(tmp_path):
    with pytest.raises(cfd.InputError, match="has only"):
        require_room(tmp_path / "new" / "a.h5", 1e18)
    assert not list(tmp_path.iterdir())


NAMES = st.sampled_from(["u", "b", "q", "θ", "velocity", "scalars", "vorticity", "field"])


@given(st.dictionaries(NAMES, st.integers(0, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_any_variables_and_uneven_times_come_back(write, tmp_path_factory, fields, ndim):
    frames = noise(2, 3, sum(max(count, 1) for count in fields.values()), *[4] * ndim)
    path = write(tmp_path_factory.mktemp("any") / "a.h5", frames, fields, ndim, times=[0, 0.1, 0.7])
    with Dataset(path) as data:
        assert list(data.fields.items()) == list(fields.items())
        assert (data.shape, data.times.tolist()) == ((4,) * ndim, [0, 0.1, 0.7])
        assert torch.equal(data.read(1), frames[1].squeeze(1))
        with pytest.raises(cfd.InputError, match=r"0\.1 to 0\.6 apart"):
            _ = data.spacing


@pytest.mark.parametrize(("fields", "version"), [({"velocity": 2}, 1), ({"u": 0, "v": 0}, 1), ({"q": 2}, 2)])
def test_a_file_states_the_lowest_version_that_describes_it(write, out, fields, version):
    with Dataset(write(out, noise(1, 2, 2, 4, 4), fields)) as data:
        assert data.attributes["format_version"] == version


@pytest.mark.parametrize("name", ["x", "time", "source", "two words", "a/b"])
def test_a_field_cannot_take_a_name_that_the_file_uses(write, out, name):
    with pytest.raises(cfd.InputError, match="cannot hold a field"):
        write(out, noise(1, 2, 4, 4), {name: 0})
