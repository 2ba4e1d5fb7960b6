"""The peers' side of the `flows` suite. pyqg and Dedalus each run it in an environment of their own."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

Case = dict[str, Any]
Run = Callable[[], Any]

STAGES = 4
"""The evaluations in one of our steps. pyqg's Adams–Bashforth step has one, so it takes this many times as many."""


def retained(case: Case) -> np.ndarray:
    """Our retained modes, as a mask on a 2-D real transform."""
    nx, ny = case["shape"]
    top_x, top_y = case["max_modes"]
    along_x = np.abs(np.fft.fftfreq(nx, 1 / nx)).round() <= top_x
    along_y = np.arange(ny // 2 + 1) <= top_y
    return along_x[:, None] & along_y


def pyqg_run(case: Case, initial: np.ndarray, source: np.ndarray) -> Run:
    """Two layers in pyqg, whose arrays are (y, x). Its filter becomes our mask, and it keeps no statistics."""
    import pyqg

    parameters = case["parameters"]
    (_, upper), (lower, _) = parameters["stretching"]
    model = pyqg.QGModel(
        nx=case["shape"][0],
        L=case["length"][0],
        rd=(upper + lower) ** -0.5,
        delta=lower / upper,
        beta=parameters["beta"],
        U1=parameters["shear"][0],
        U2=parameters["shear"][1],
        rek=parameters["bottom_drag"],
        dt=case["dt"] / STAGES,
        tavestart=np.inf,
        twrite=np.inf,
        log_level=0,
        ntd=int(case["variant"]),
    )
    model.filtr = retained(case).astype(float)

    def run() -> np.ndarray:
        model.q = np.ascontiguousarray(initial[0].swapaxes(1, 2))
        for _ in range(STAGES * case["steps"]):
            model._step_forward()
        return model.q.swapaxes(1, 2)[None]

    return run


def dedalus_run(case: Case, initial: np.ndarray, source: np.ndarray) -> Run:
    """Boussinesq flow in Dedalus, from a streamfunction, with every linear term implicit in its four-stage RK443."""
    import dedalus.public as d3

    logging.disable(logging.INFO)
    coordinates = d3.CartesianCoordinates("x", "y")
    distributor = d3.Distributor(coordinates, dtype=np.float64)
    bases = [
        d3.RealFourier(axis, size=2 * top + 2, bounds=(0, length), dealias=3 / 2)
        for axis, top, length in zip(coordinates.coords, case["max_modes"], case["length"])
    ]
    psi = distributor.Field(name="psi", bases=bases)
    b = distributor.Field(name="b", bases=bases)
    gauge = distributor.Field(name="gauge")
    names = {
        "psi": psi,
        "b": b,
        "gauge": gauge,
        "w": -d3.lap(psi),
        "u": -d3.skew(d3.grad(psi)),
        "dx": lambda field: d3.Differentiate(field, coordinates["x"]),
    }
    problem = d3.IVP([psi, b, gauge], namespace=case["parameters"] | names)
    problem.add_equation("dt(w) - viscosity * lap(w) - dx(b) + gauge = -u @ grad(w)")
    problem.add_equation("dt(b) - diffusivity * lap(b) - stratification * dx(psi) = -u @ grad(b)")
    problem.add_equation("integ(psi) = 0")
    solver = problem.build_solver(d3.RK443)

    scales = [points / basis.size for points, basis in zip(case["shape"], bases)]
    squared = sum(k**2 for k in np.meshgrid(*(basis.wavenumbers for basis in bases), indexing="ij"))
    vorticity = distributor.Field(bases=bases)

    def run() -> np.ndarray:
        for field, values in zip((vorticity, b), initial[0]):
            field.change_scales(scales)
            field["g"] = values
        psi["c"] = vorticity["c"] / np.where(squared > 0, squared, np.inf)
        for _ in range(case["steps"]):
            solver.step(case["dt"])
        vorticity["c"] = psi["c"] * squared
        for field in (vorticity, b):
            field.change_scales(scales)
        return np.stack([vorticity["g"], b["g"]])[None]

    return run
