"""The settings of the presets with an obstacle. Lengths are in the body's size, and the stream has the speed 1.

Each inset is `wall_offset` of the edge, the viscosity and the permeability, so that the wall lies on the surface.
"""

from typing import Any

from torch_cfd.runs.settings import RunSettings


def _stream_past(obstacle: dict[str, Any], sponge: dict[str, Any], shape: tuple[int, int], **more: Any) -> RunSettings:
    """Frames keep every mode, since the force on a body lies in the finest ones."""
    return RunSettings(
        parameters={"forcing": [{"kind": "obstacle"} | obstacle, {"kind": "sponge"} | sponge]},
        mean_flow=(1.0, 0.0),
        grid=shape,
        resolution=shape,
        tolerance=1e-3,
        **more,
    )


CYLINDER = _stream_past(
    obstacle={
        "region": {"kind": "circle", "centre": [4.0, 4.0], "radius": 0.5},
        "permeability": 0.0063,
        "edge": 0.0252,
        "inset": 0.0258,
    },
    sponge={"region": {"kind": "slab", "axis": 0, "start": 14.0, "stop": 16.0}, "strength": 4.0, "edge": 0.4},
    shape=(512, 256),
    length=(16.0, 8.0),
    viscosity=0.01,
    initial_wavenumber=1.5,
    initial_amplitude=0.5,
    warmup=50,
    spacing=0.25,
)


def _airfoil(reynolds: float, shape: tuple[int, int], **surface: float) -> RunSettings:
    return _stream_past(
        obstacle={"region": {"kind": "airfoil", "nose": [0.7, 0.8], "angle": 6.0}, **surface},
        sponge={"region": {"kind": "slab", "axis": 0, "start": 3.6, "stop": 3.95}, "strength": 25.0, "edge": 0.05},
        shape=shape,
        length=(4.0, 1.5),
        viscosity=1 / reynolds,
        initial_wavenumber=6,
        initial_amplitude=0.1,
        warmup=6,
        spacing=0.05,
    )


AIRFOIL = _airfoil(4000, (512, 384), permeability=0.003, edge=0.0065, inset=0.0113)
FASTER_AIRFOILS = {
    10_000: _airfoil(10_000, (800, 600), permeability=0.0019, edge=0.0041, inset=0.0078),
    23_000: _airfoil(23_000, (1280, 960), permeability=0.0012, edge=0.0026, inset=0.0053),
}
"""By their Reynolds numbers. The grid and the edge shrink as the boundary layer does."""
