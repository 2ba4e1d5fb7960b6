"""The fast CUDA path: one step, captured as a graph and replayed without launch overhead."""

from torch_cfd.backends.cuda.graphs import Scheme, StepGraphs

__all__ = ["Scheme", "StepGraphs"]
