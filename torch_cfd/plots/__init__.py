"""Figures of a trajectory, from tensors or from a dataset. They need no display."""

from torch_cfd.plots.drawing import draw_field, draw_spectrum, new_figure, picture, save
from torch_cfd.plots.trajectory import animation, fields, plot_dataset, series, spectra

__all__ = [
    "animation",
    "draw_field",
    "draw_spectrum",
    "fields",
    "new_figure",
    "picture",
    "plot_dataset",
    "save",
    "series",
    "spectra",
]
