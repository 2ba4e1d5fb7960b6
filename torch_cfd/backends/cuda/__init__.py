"""The fast CUDA path: one step in a few fused kernels, captured as a graph and replayed without launch overhead."""

from torch_cfd.backends.cuda.fused import fuses
from torch_cfd.backends.cuda.graphs import StepGraphs
from torch_cfd.backends.cuda.scheme import Scheme

__all__ = ["Scheme", "StepGraphs", "fuses"]
