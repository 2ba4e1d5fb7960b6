"""Each fixture is written with the library that the layout's own writer uses."""

import json
import math

import h5py
import numpy as np
import pytest
import scipy.io
import torch
import xarray
from helpers import SHARED, TINY_MODEL, error, flags, needs_shared, noise
from outside_files import FRAMES, SAMPLES, SHAPE, sampled, write_fno, write_well

from data_gen.formats import importing
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset


def imported(path="runs/data.h5"):
    with Dataset(path) as data:
        return torch.stack([data.read(sample) for sample in range(data.samples)]), data.times.tolist(), data.physics


@pytest.fixture(params=[2**22, 500], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(importing, "BLOCK_POINTS", request.param)


@pytest.mark.parametrize("version", [5, 7.3])
def test_fno_paper(run, blocks, version):
    write_fno("ns_V1e-4_N3_T4.mat", sampled("w"), range(FRAMES), version)
    assert "name gives the viscosity" in run("data-gen import ns_V1e-4_N3_T4.mat")
    frames, times, physics = imported()
    assert error(frames, sampled("w")) == 0
    assert (times, physics.viscosity, physics.length, physics.forcing) == (
        [0, 1, 2, 3, 4],
        1e-4,
        (1.0,),
        "diagonal-wave",
    )
    assert "up to date" in run("data-gen import ns_V1e-4_N3_T4.mat")


def test_torch_cfd(run, blocks):
    torch.save(
        {"vorticity": torch.tensor(sampled("w", offset=(0.375, 0.375))), "stream": torch.empty(0), "residual": []},
        "d.pt",
    )
    assert "--length, --viscosity, --spacing" in run("data-gen import d.pt", status=1)
    run("data-gen import d.pt --preset forced-turbulence --out unshifted.h5")
    assert error(imported("unshifted.h5")[0], sampled("w", offset=(0.375, 0.375))) == 0
    run("data-gen import d.pt --preset forced-turbulence --offset 0.375")
    frames, times, _ = imported()
    assert error(frames, sampled("w")) < 1e-13
    assert times[:2] == pytest.approx([30, 30.2])


def test_pino(run, blocks):
    np.save("NS_fft_Re500_T3.npy", sampled("w"))
    assert "--layout pino" in run("data-gen import NS_fft_Re500_T3.npy", status=1)
    run("data-gen import NS_fft_Re500_T3.npy --layout pino")
    frames, times, physics = imported()
    assert error(frames, sampled("w")) == 0
    assert (times[-1], physics.viscosity, physics.drag, physics.forcing) == (1, 1 / 500, 0, "kolmogorov")
    with Dataset("runs/data.h5") as data:
        assert data.attributes["consecutive"] == 1
        assert data.source[0, 0].item() == pytest.approx(-4)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_jax_cfd(run, blocks, engine):
    length, dims = (2 * math.pi, 3.0), ("sample", "time", "x", "y")
    variables = {
        name: (dims, sampled(name, length, offset), {"offset": offset})
        for name, offset in (("u", (1, 0.5)), ("v", (0.5, 1)))
    }
    centres = {axis: (np.arange(n) + 0.5) * side / n for axis, n, side in zip("xy", SHAPE, length)}
    xarray.Dataset(variables, {"time": 0.25 * np.arange(FRAMES), **centres}, {"stable_time_step": 0.007}).to_netcdf(
        "d.nc", engine=engine
    )
    run("data-gen import d.nc --viscosity 1e-3")
    frames, times, physics = imported()
    assert error(frames, sampled("w", length)) < 1e-12
    assert (times[1], physics.length) == (0.25, length)


@pytest.mark.parametrize("labels", ["periodic", "inclusive", "repeated edge", "centred"])
def test_the_well(run, blocks, labels):
    length = (1.0, 2.0)
    points = [n + (labels == "repeated edge") for n in SHAPE]
    offset = (0.5, -9.5) if labels == "centred" else (0, 0)
    velocity = np.stack([sampled(name, length, offset, points=points) for name in "uv"], -1)
    axes = [
        np.linspace(0, side, p, endpoint=labels in ("inclusive", "repeated edge")) + o * side / p
        for side, p, o in zip(length, points, offset)
    ]
    write_well("d.hdf5", velocity, *axes)
    assert "pressure is left out" in run("data-gen import d.hdf5 --viscosity 0.01")
    frames, times, physics = imported()
    assert error(frames, sampled("w", length)) < 1e-5
    assert (times[1], physics.length) == (0.5, length)


def test_a_mean_velocity_becomes_the_mean_flow(run):
    np.save("d.npy", np.stack([sampled("u") + 2, sampled("v")], 2))
    run("data-gen import d.npy --length 1 --viscosity 0.1 --spacing 1")
    frames, _, physics = imported()
    assert error(frames, sampled("w")) < 1e-13
    assert physics.mean_flow == pytest.approx((2, 0))


def test_a_single_field_and_named_axes(run):
    with h5py.File("field.h5", "w") as file:
        file["group/anything"] = sampled("w")[0, 0]
    run("data-gen import field.h5 --length 1 --viscosity 0.1 --out one.h5")
    assert error(imported("one.h5")[0], sampled("w")[:1, :1]) == 0
    np.savez("d.npz", w=sampled("w").transpose(1, 3, 2, 0))
    run("data-gen import d.npz --axes tyxn --preset forced-turbulence")
    run("data-gen import d.npz --axes txyn --swap-axes --preset forced-turbulence --out swapped.h5")
    assert error(imported()[0], sampled("w")) == error(imported("swapped.h5")[0], sampled("w")) == 0


def test_walls_import_as_plain_arrays_for_training_alone(run):
    velocity = noise(4, 10, 12, 20, 2).numpy()
    with h5py.File("ns_incom_inhom.h5", "w") as file:
        file["velocity"], file["particles"], file["force"] = velocity, velocity[..., :1], velocity[:, 0]
    assert "walls" in run("data-gen import ns_incom_inhom.h5 --viscosity 0.01", status=1)
    run("data-gen import ns_incom_inhom.h5 --plain")
    assert error(imported()[0], np.moveaxis(velocity, -1, 2)) == 0
    run("fno train --epochs 1", *flags(TINY_MODEL))
    assert "unseen" in run("fno evaluate")
    assert "states no equation" in run("finetune", status=1)


def test_an_fno_paper_file_goes_through_training_and_finetuning(run):
    run(
        "data-gen forced-turbulence --samples 4 --grid 48 --resolution 32 --warmup 0 --spacing 1 --frames 13 "
        "--out own.h5"
    )
    frames, times, _ = imported("own.h5")
    write_fno("ns_V1e-3_N4_T12.mat", frames.numpy(), times, 7.3)
    run("data-gen import ns_V1e-3_N4_T12.mat")
    run("fno train --epochs 1 --width 4 --modes 4")
    run("finetune --norm h-1")
    with Dataset("runs/refined.h5") as refined:
        assert refined.file["error_after"][0] < 1e-3 < refined.file["error_before"][0]


def test_a_velocity_in_separate_arrays(run):
    """Even a user who names only `u` means the velocity."""
    np.savez("d.npz", u=sampled("u"), v=sampled("v"), p=sampled("w"))
    assert "p is left out" in run("data-gen import d.npz --length 1 --viscosity 0.1 --spacing 1")
    run("data-gen import d.npz --variable u --length 1 --viscosity 0.1 --spacing 1 --form velocity --out velocity.h5")
    assert error(imported()[0], sampled("w")) < 1e-13
    assert error(imported("velocity.h5")[0], np.stack([sampled("u"), sampled("v")], 2)) == 0


def test_w_beside_u_and_v_needs_the_equation(run):
    np.savez("d.npz", u=sampled("u"), v=sampled("v"), w=sampled("w"))
    line = "data-gen import d.npz --length 1 --viscosity 0.1 --spacing 1"
    assert "third component or a vorticity" in run(line, status=1)
    run(line, "--equation", "navier-stokes-2d")
    assert error(imported()[0], sampled("w")) < 1e-13


def test_a_velocity_shows_that_its_axes_are_swapped(run):
    np.savez("d.npz", u=sampled("u").swapaxes(2, 3), v=sampled("v").swapaxes(2, 3))
    line = "data-gen import d.npz --length 1 --viscosity 0.1 --spacing 1"
    assert "--swap-axes" in run(line, status=1)
    run(line, "--swap-axes")
    assert error(imported()[0], sampled("w")) < 1e-13


@pytest.mark.parametrize("named", [True, False], ids=["h5netcdf", "h5py"])
def test_fluidsim(run, named):
    length = (1.0, 2.0)
    fields = {name: sampled(key, length)[0, 0].T for name, key in (("ux", "u"), ("uy", "v"), ("rot", "w"))}
    if named:
        state = xarray.Dataset({name: (("y", "x"), values) for name, values in fields.items()})
        state.to_netcdf("state_phys.nc", group="state_phys", engine="h5netcdf")
    with h5py.File("state_phys.nc", "a") as file:
        for name, values in {} if named else fields.items():
            file[f"state_phys/{name}"] = values
        file["state_phys"].attrs["time"] = 2.5
        file.create_group("info_simul/params/oper").attrs.update(Lx=1.0, Ly=2.0)
        file["info_simul/params"].attrs.update(nu_2=0.03, nu_4=0.0, nu_8=1e-12)
    run("data-gen import state_phys.nc")
    frames, times, physics = imported()
    assert error(frames, sampled("w", length)[:1, :1]) < 1e-13
    assert (times, physics.length, physics.viscosity, physics.hyperviscosity_order) == ([2.5], length, 0.03, 4)


def test_dedalus_keeps_its_uneven_times(run):
    times = [0, 0.1, 0.21, 0.3, 0.42]
    with h5py.File("snapshots_s1.h5", "w") as file:
        task = file.create_dataset("tasks/u", data=np.stack([sampled("u")[0], sampled("v")[0]], 1))
        task.attrs["grid_space"] = [True, True]
        scales = {"iteration": np.arange(5), "sim_time": times, "x_hash_1f": np.arange(12) / 12}
        scales["z_hash_2e"] = np.arange(20) / 20
        for (name, values), axis, label in zip(scales.items(), (0, 0, 2, 3), "ttxz"):
            file.create_dataset(f"scales/{name}", data=values).make_scale(name)
            task.dims[axis].label = label
            task.dims[axis].attach_scale(file[f"scales/{name}"])
    assert "uneven" in run("data-gen import snapshots_s1.h5 --viscosity 0.1")
    frames, stored_times, _ = imported()
    assert error(frames, sampled("w")[:1]) < 1e-13
    assert stored_times == times
    with Dataset("runs/data.h5") as data, pytest.raises(InputError, match="evenly spaced"):
        _ = data.spacing


def test_pdebench_in_one_dimension(run):
    tensor = sampled("w")[:, :, 0].astype("float32")
    with h5py.File("1D_Burgers_Sols_Nu0.01.hdf5", "w") as file:
        file["tensor"] = tensor
        file["x-coordinate"] = np.float32(-1 + (np.arange(20) + 0.5) / 10)
        file["t-coordinate"] = np.float32(0.01 * np.arange(FRAMES + 1))
        file.attrs["Nu"] = 0.01
    run("data-gen import 1D_Burgers_Sols_Nu0.01.hdf5")
    frames, times, physics = imported()
    assert error(frames, tensor) == 0
    assert (physics.equation, physics.length, physics.viscosity) == ("burgers", (2.0,), 0.01 / math.pi)
    assert times == pytest.approx(0.01 * np.arange(FRAMES), abs=1e-15)


def test_apebench_has_the_opposite_sign(run):
    vorticity = sampled("w", shape=(12, 12))
    np.save("d.npy", -vorticity[:, :, None])
    run("data-gen import d.npy --layout apebench --length 1 --viscosity 0.1 --spacing 1")
    run("data-gen import d.npy --flip-sign --length 1 --viscosity 0.1 --spacing 1 --out flag.h5")
    assert error(imported()[0], vorticity) == error(imported("flag.h5")[0], vorticity) == 0


@pytest.mark.parametrize(("name", "order"), [("NS-shuffle.npy", [0, 1, 2]), ("NS.npy", [2, 0, 1])])
def test_pinos_shuffled_rows_are_not_consecutive(run, name, order):
    long_run = sampled("w").reshape(-1, *SHAPE)
    np.save(name, np.stack([long_run[4 * row : 4 * row + 5] for row in order]))
    run("data-gen import --layout pino", name)
    with Dataset("runs/data.h5") as data:
        assert data.attributes["consecutive"] == 0
        assert len(set(data.content.placement.run)) == 1  # so a split knows that they are one run


def test_a_well_box_that_its_labels_get_wrong(run):
    length = (1.0, 2.0)
    velocity = np.stack([sampled(name, length) for name in "uv"], -1)
    write_well("d.hdf5", velocity, *(np.linspace(0, 1, n) for n in SHAPE))
    assert "--length 1 2," in run("data-gen import d.hdf5 --viscosity 0.01", status=1)
    run("data-gen import d.hdf5 --viscosity 0.01 --length 1 2")
    assert error(imported()[0], sampled("w", length)) < 1e-5


def test_a_well_files_tensors_are_kept_and_its_constants_named(run):
    velocity = np.stack([sampled(name) for name in "uv"], -1)
    write_well("d.hdf5", velocity, *(np.arange(n) / n for n in SHAPE))
    tensor = noise(SAMPLES, FRAMES, *SHAPE, 2, 2, dtype=torch.float32)
    with h5py.File("d.hdf5", "a") as file:
        file["t2_fields/stress"] = tensor
        file.create_dataset("t0_fields/density", data=velocity[:, 0, ..., 0]).attrs["time_varying"] = False
    assert "t0_fields/density is left out" in run("data-gen import d.hdf5 --plain")
    assert error(imported()[0][:, :, 3:], tensor.flatten(-2).movedim(-1, 2)) == 0


def test_bfloat16(run):
    values = torch.tensor(sampled("w")).bfloat16()
    torch.save(values, "d.pt")
    run("data-gen import d.pt --preset forced-turbulence")
    assert error(imported()[0], values.float()) == 0


def test_an_edited_file_is_noticed_and_the_input_is_never_the_output(run):
    np.save("d.npy", sampled("w"))
    line = "data-gen import d.npy --preset forced-turbulence"
    run(line)
    edited = sampled("w")
    edited[1, 2, 3, 4] += 1
    np.save("d.npy", edited)
    assert "has changed" in run(line, status=1)
    run(line, "--overwrite")
    assert error(imported()[0], edited) == 0
    assert "up to date" not in run(line, "--overwrite")
    assert "is an input" in run(line, "--overwrite", "--out", "d.npy", status=1)
    assert np.array_equal(np.load("d.npy"), edited)


def test_what_release_0_1_read_wrongly_is_not_up_to_date(run):
    np.save("d.npy", sampled("w"))
    run("data-gen import d.npy --preset forced-turbulence")
    with h5py.File("runs/data.h5", "a") as file:
        settings = json.loads(file.attrs["settings"])
        del settings["reading"]
        file.attrs["settings"] = json.dumps(settings)
        file["vorticity"][:] = np.roll(sampled("w"), 1, -1)
    assert "by the rules of release 0.1" in run("data-gen import d.npy --preset forced-turbulence", status=1)


@needs_shared
@pytest.mark.parametrize(
    ("name", "equation", "points", "length"),
    [
        ("deephpms/KS_chaotic.mat", "--equation kuramoto-sivashinsky", 511, 32 * math.pi),
        ("deephpms/burgers.mat", "--equation burgers --viscosity 0.1", 256, 16),
        ("pinns/burgers_shock.mat", f"--equation burgers --viscosity {0.01 / math.pi}", 255, 2),
    ],
)
def test_files_from_pinns_and_deephpms(run, name, equation, points, length):
    path = SHARED / "data" / name
    run(f"data-gen import {equation}", path)
    frames, times, physics = imported()
    saved = scipy.io.loadmat(path)
    assert error(frames[0], saved["usol"].real[:points].T) == 0
    assert (times, physics.length) == (pytest.approx(saved["t"].ravel()), (length,))
    if name.startswith("deephpms"):
        run("data-gen check")


@needs_shared
def test_the_fno_papers_benchmark_needs_no_flags(run):
    run("data-gen import", SHARED / "reference" / "NavierStokes_V1e-5_N3_T20.mat")
    frames, times, physics = imported()
    assert (frames.shape, times, physics.viscosity) == ((3, 21, 64, 64), list(range(21)), 1e-5)


@needs_shared
def test_a_files_own_source_is_its_forcing(run):
    run("data-gen import", SHARED / "reference" / "forced-turbulence.h5")
    with Dataset("runs/data.h5") as data, h5py.File(SHARED / "reference" / "forced-turbulence.h5") as file:
        assert error(data.source, file["source"][:]) == 0
