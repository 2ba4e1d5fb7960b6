"""A known flow, and writers that store it as other programs do."""

import math

import h5py
import numpy as np
import scipy.io

SHAPE, SAMPLES, FRAMES = (12, 20), 3, 5
AMPLITUDES = 1 + np.arange(SAMPLES * FRAMES).reshape(SAMPLES, FRAMES, 1, 1) / 7


def sampled(name, length=(1.0, 1.0), offset=(0, 0), shape=SHAPE, points=None):
    """u, v or ω of ψ = sin(ax + 0.3) cos(2by + 1): a swap or a shift changes each of them."""
    x, y = np.meshgrid(
        *((np.arange(p) + o) * side / n for p, n, side, o in zip(points or shape, shape, length, offset)), indexing="ij"
    )
    a, b = 2 * math.pi / length[0], 4 * math.pi / length[1]
    p, q = a * x + 0.3, b * y + 1
    return (
        AMPLITUDES
        * {
            "u": -b * np.sin(p) * np.sin(q),
            "v": -a * np.cos(p) * np.cos(q),
            "w": (a**2 + b**2) * np.sin(p) * np.cos(q),
        }[name]
    )


def write_fno(path, frames, times, version):
    arrays = {"a": frames[:, 0], "u": np.moveaxis(frames[:, 1:], 1, -1), "t": np.array([times[1:]], float)}
    if version == 5:
        return scipy.io.savemat(path, arrays)
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values.T, compression="gzip")


def write_well(path, velocity, x, y, boundary="PERIODIC"):
    with h5py.File(path, "w") as file:
        file["t1_fields/velocity"] = velocity.astype("float32")
        file["t0_fields/pressure"] = velocity[..., 0].astype("float32")
        file["scalars/Reynolds"] = 100.0
        for name, values in {"x": x, "y": y, "time": 0.5 * np.arange(FRAMES)}.items():
            file[f"dimensions/{name}"] = values.astype("float32")
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        file.create_group("boundary_conditions/y_edge").attrs["bc_type"] = boundary
