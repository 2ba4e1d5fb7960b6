"""The fast CPU path: whole runs of time steps as one vectorised kernel, compiled at run time by LLVM."""

from torch_cfd.backends.cpu.march import evaluate, march, supports

__all__ = ["evaluate", "march", "supports"]
