"""One field, saved in many ways, imports to one dataset or is refused with its cause."""

import math
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import scipy.io
import torch
import xarray
from helpers import error
from hypothesis import event, given, settings
from hypothesis import strategies as st

from data_gen import import_file
from torch_cfd.errors import InputError
from torch_cfd.storage import Dataset
from torch_cfd.storage.arrays import read_snapshot

LENGTH = {"x": 2 * math.pi, "y": 3.0}
SIZES = {"n": 3, "t": 5, "x": 12, "y": 16}
TIMES = 0.5 + 0.25 * np.arange(SIZES["t"])
NAMES = {
    "n": ["sample", "batch", "member"],
    "t": ["t", "time", "tt", "t-coordinate"],
    "x": ["x", "X", "x-coordinate", "lon"],
    "y": ["y", "Y", "y-coordinate", "lat"],
}
VARIABLES = [("vorticity",), ("omega",), ("anything",), ("u", "v"), ("ux", "uy"), ("Vx", "Vy")]
NAMED_CONTAINERS = ["netcdf3", "netcdf4", "scales"]
CONTAINERS = [*NAMED_CONTAINERS, "npz", "mat", "mat73", "h5", "pt"]


def points(letter, convention="periodic"):
    size = SIZES[letter]
    cells = {
        "periodic": np.arange(size),
        "repeated end": np.arange(size + 1),
        "centred": np.arange(size) + 0.5,
        "end only": np.arange(size) + 1,
        "falling": np.arange(size)[::-1],
    }[convention]
    return cells * LENGTH[letter] / size


def flow(x, y):
    """ω, u and v of ψ = sin(ax + 0.3) cos(by + 1), as (sample, time, x, y)."""
    a, b = 2 * math.pi / LENGTH["x"], 4 * math.pi / LENGTH["y"]
    p, q = a * x[:, None] + 0.3, b * y + 1
    amplitude = 1 + np.arange(SIZES["n"] * SIZES["t"]).reshape(SIZES["n"], SIZES["t"], 1, 1) / 7
    vorticity = (a**2 + b**2) * np.sin(p) * np.cos(q)
    return amplitude * vorticity, amplitude * -b * np.sin(p) * np.sin(q), amplitude * -a * np.cos(p) * np.cos(q)


TRUTH = flow(points("x"), points("y"))[0]


def save(folder, container, data, packed=False):
    """Write an xarray dataset with the container's own library. Only `NAMED_CONTAINERS` keep its dimensions."""
    arrays = {name: variable.to_numpy().copy() for name, variable in data.variables.items()}
    path = folder / (
        "d." + {"netcdf3": "nc", "netcdf4": "nc", "scales": "h5", "mat73": "mat"}.get(container, container)
    )
    if container.startswith("netcdf"):
        packing = {"dtype": "int16", "scale_factor": 2e-3, "add_offset": 1.0, "_FillValue": -32767}
        encoding = dict.fromkeys(data.data_vars, packing) if packed else None
        data.to_netcdf(path, engine="scipy" if container == "netcdf3" else "h5netcdf", encoding=encoding)
    elif container == "npz":
        np.savez(path, **arrays)
    elif container == "mat":
        scipy.io.savemat(path, {name.replace("-", "_"): values for name, values in arrays.items()})
    elif container == "pt":
        torch.save({name: torch.from_numpy(values) for name, values in arrays.items()}, path)
    else:
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file[name] = np.atleast_2d(values).T if container == "mat73" else values
            for name in data.data_vars if container == "scales" else ():
                for axis, dim in zip(file[name].dims, data[name].dims):
                    axis.label = dim
    return path


def read(path, **options):
    import_file(path, path.with_name("out.h5"), overwrite=True, **options)
    with Dataset(path.with_name("out.h5")) as data:
        return torch.stack([data.read(row, gaps=True) for row in range(data.samples)]), data.times, data.length


def named(vorticity, dims=("sample", "time", "x", "y"), **coordinates):
    coordinates = {"time": TIMES, "x": points("x"), "y": points("y")} | coordinates
    return xarray.Dataset({"vorticity": (dims, vorticity)}, coordinates)


conventions = st.sampled_from(["periodic", "repeated end", "centred", "end only", "falling"])


@settings(max_examples=80)
@given(
    container=st.sampled_from(CONTAINERS),
    order=st.permutations("ntxy"),
    dims=st.fixed_dictionaries({letter: st.sampled_from(names) for letter, names in NAMES.items()}),
    variables=st.sampled_from(VARIABLES),
    encoding=st.sampled_from(["float64", "float32", ">f8", "complex128", "packed"]),
    ends=st.tuples(conventions, conventions),
    square=st.booleans(),
)
def test_every_way_of_saving_gives_one_dataset(container, order, dims, variables, encoding, ends, square):
    """With `square`, there are as many samples as frames, so only a name can tell them apart."""
    x, y = map(points, "xy", ends)
    rows = [0, 1, 2, 1, 0] if square else [0, 1, 2]
    vorticity, *velocity = (values[rows] for values in flow(x, y))
    unsupported = {"netcdf3": ("complex128", ">f8"), "netcdf4": ("complex128", ">f8"), "pt": (">f8", "packed")}
    if encoding in unsupported.get(container, ("packed",)):
        encoding = "float64"
    dtype = "float64" if encoding == "packed" else encoding
    fields = [vorticity] if len(variables) == 1 else velocity
    data = xarray.Dataset(
        {name: ([dims[letter] for letter in "ntxy"], values.astype(dtype)) for name, values in zip(variables, fields)},
        {dims[letter]: values.astype(np.finfo(dtype).dtype.name) for letter, values in zip("txy", (TIMES, x, y))},
    ).transpose(*(dims[letter] for letter in order))
    with tempfile.TemporaryDirectory() as folder:
        path = save(Path(folder), container, data, packed=encoding == "packed")
        if square and container not in NAMED_CONTAINERS:
            event("refused")
            with pytest.raises(InputError, match=r"2 of its axes are as long as .*--axes"):
                read(path, viscosity=0.1)
            frames, times, length = read(path, viscosity=0.1, axes="".join(order))
        else:
            frames, times, length = read(path, viscosity=0.1)
    assert error(frames, TRUTH[rows]) < {"packed": 1e-3, "float32": 1e-5}.get(encoding, 1e-12)
    assert times == pytest.approx(TIMES)
    assert length == pytest.approx(tuple(LENGTH.values()), rel=1e-12)


@pytest.mark.parametrize("container", ["netcdf3", "netcdf4"])
@pytest.mark.parametrize("packed", [True, False])
def test_a_fill_value_is_a_gap(tmp_path, container, packed):
    holed = TRUTH.copy()
    holed[1, 2, 3:5, 4] = np.nan
    data = named(holed)
    data["vorticity"].encoding["_FillValue"] = -9999.0
    frames, _, _ = read(save(tmp_path, container, data, packed), viscosity=0.1)
    np.testing.assert_allclose(frames, holed, atol=1e-3)


def test_what_a_stopped_netcdf_writer_never_wrote_is_a_gap(tmp_path):
    data = named(TRUTH.astype("float32"))
    data["vorticity"][2, 3:] = 9.969209968386869e36
    data["vorticity"].encoding["_FillValue"] = None
    frames, _, _ = read(save(tmp_path, "netcdf3", data), viscosity=0.1)
    assert frames[2, 3:].isnan().all()
    assert error(frames[:2], TRUTH[:2]) < 1e-6


def test_a_velocity_with_gaps_stays_a_velocity(tmp_path):
    _, u, v = flow(points("x"), points("y"))
    u[:, :, 2, 3] = np.nan
    data = named(u).rename(vorticity="u").assign(v=lambda data: (data.u.dims, v))
    path = save(tmp_path, "netcdf4", data)
    np.testing.assert_array_equal(read(path, viscosity=0.1)[0], np.stack([u, v], 2))
    with pytest.raises(InputError, match=r"has gaps.*--form velocity"):
        read(path, viscosity=0.1, form="vorticity")


def test_the_files_coordinates_override_a_preset_and_flags_override_both(tmp_path):
    path = save(tmp_path, "npz", named(TRUTH))
    _, times, length = read(path, preset="decaying-turbulence")
    assert (times.tolist(), length) == (TIMES.tolist(), tuple(LENGTH.values()))
    _, times, length = read(path, preset="decaying-turbulence", spacing=2, start_time=1, length=5)
    assert (times[:2].tolist(), length) == ([1, 3], (5, 5))


def test_labelled_components_are_read_by_label(tmp_path):
    _, u, v = flow(points("x"), points("y"))
    data = named(np.stack([v, u]), ("component", "sample", "time", "x", "y"), component=["v", "u"])
    frames, _, _ = read(save(tmp_path, "netcdf4", data.rename(vorticity="velocity")), viscosity=0.1)
    assert error(frames, TRUTH) < 1e-13


def test_dates_become_seconds(tmp_path):
    dates = np.datetime64("2020-01-01") + np.arange(5) * np.timedelta64(250, "ms")
    _, times, _ = read(save(tmp_path, "netcdf4", named(TRUTH, time=dates)), viscosity=0.1)
    assert times == pytest.approx(0.25 * np.arange(5))


def test_a_mesh_tells_x_from_y_on_a_square(tmp_path):
    line = np.arange(12) * math.pi / 6
    x, y = np.meshgrid(line, line)  # as in MATLAB, y comes first
    scipy.io.savemat(tmp_path / "d.mat", {"X": x, "Y": y, "Omega": np.cos(x) + np.sin(2 * y)})
    frames, _, length = read(tmp_path / "d.mat", viscosity=0.1)
    assert error(frames[0, 0], np.cos(line)[:, None] + np.sin(2 * line)) == 0
    assert length == (2 * math.pi,) * 2


def test_a_symmetric_field_on_cell_centres_keeps_its_last_point(tmp_path):
    centres = (np.arange(16) + 0.5) * math.pi / 8
    np.savez(tmp_path / "d.npz", x=centres, t=[0.0, 1.0, 2.0], u=np.cos(centres) * [[3], [2], [1]])
    frames, _, _ = read(tmp_path / "d.npz", viscosity=0.1)
    assert error(frames[0, 2], np.cos(centres - math.pi / 16)) < 1e-13


@pytest.mark.parametrize("forcing", ["none", "kolmogorov"])
def test_only_a_forcing_moves_a_centred_box_to_the_origin(tmp_path, forcing):
    x, y = (points(letter) - LENGTH[letter] / 2 for letter in "xy")
    saved = flow(x, y)[0]
    frames, _, _ = read(save(tmp_path, "netcdf4", named(saved, x=x, y=y)), viscosity=0.1, forcing=forcing)
    assert error(frames, saved if forcing == "none" else TRUTH) < 1e-13


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.assign_coords(y=np.linspace(0, 3, 16)), "--length 6.28318531 3 if they are only labels"),
        (lambda data: data.assign_coords(y=np.cos(np.linspace(0, 3, 16))), "not evenly spaced"),
        (lambda data: data.rename(x="row", y="column"), "'row' is not known.*--axes"),
        (lambda data: data.assign_coords(time=[0, 1, 1, 2, 3.0]), "times must increase"),
    ],
)
def test_ambiguous_coordinates_are_refused(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        read(save(tmp_path, "netcdf4", change(named(TRUTH))), viscosity=0.1)


MATRIX = TRUTH[0, 0]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savetxt(path, MATRIX, header="vorticity at t = 0"),
        lambda path: np.savetxt(path, MATRIX, delimiter=",", newline=",\r\n", encoding="utf-8-sig"),
        lambda path: np.savetxt(path, MATRIX, delimiter="\t", header="Run 7, vorticity\n", comments=""),
        lambda path: pandas.DataFrame(MATRIX).to_csv(path),
        lambda path: pandas.DataFrame(MATRIX).to_csv(path, index=False, sep=";", decimal=","),
        lambda path: named(TRUTH).isel(sample=0, time=0, drop=True).to_dataframe(["y", "x"]).to_csv(path),
    ],
    ids=["numpy", "windows", "title", "pandas", "decimal commas", "a row for each point"],
)
def test_text_matrices(tmp_path, write):
    write(tmp_path / "d.csv")
    frames, _, _ = read(tmp_path / "d.csv", viscosity=0.1, length=1)
    assert error(frames[0, 0], MATRIX) < 1e-15


def test_an_initial_field_is_read_by_the_same_rules(tmp_path):
    x, y = points("x", "repeated end"), points("y", "falling")
    data = named(flow(x, y)[0], x=x, y=y).isel(sample=0).transpose("y", "time", "x")
    snapshot = read_snapshot(save(tmp_path, "netcdf3", data.assign_attrs(nu=0.02), packed=True), ndim=2)
    assert error(snapshot.field[0], TRUTH[0, -1]) < 1e-4
    assert snapshot[1:] == ("vorticity", {"length": list(LENGTH.values()), "viscosity": 0.02}, TIMES[-1])


@pytest.mark.parametrize("axis", [0, -1])
def test_an_initial_velocity_may_lead_or_end_with_its_components(tmp_path, axis):
    velocity = np.stack([values[0, 0] for values in flow(points("x"), points("y"))[1:]])
    np.save(tmp_path / "u.npy", np.moveaxis(velocity, 0, axis))
    assert error(read_snapshot(tmp_path / "u.npy", ndim=2).field, velocity) == 0
    np.save(tmp_path / "many.npy", TRUTH[0])
    with pytest.raises(InputError, match="neither a 2-D field nor a 2-D velocity"):
        read_snapshot(tmp_path / "many.npy", ndim=2)
