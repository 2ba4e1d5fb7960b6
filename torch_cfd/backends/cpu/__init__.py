"""The fast CPU path: whole runs of time steps as one vectorised kernel, compiled at run time by LLVM.

docs/kernel.md has a diagram of its memory and a glossary of its terms.
"""

from torch_cfd.backends.cpu import staged
from torch_cfd.backends.cpu.evaluation import Evaluator
from torch_cfd.backends.cpu.march import march, supports
from torch_cfd.backends.cpu.run import Run

__all__ = ["Evaluator", "Run", "march", "staged", "supports"]
