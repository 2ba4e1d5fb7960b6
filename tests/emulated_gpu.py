"""A second device that computes on the CPU, and counts what would cost time on a GPU.

It refuses operations that mix devices. Its graphs replay the recorded operations and no Python, and refuse transfers
while they are captured. Triton's interpreter runs our kernels. It does not stand for cuFFT, streams or the memory
pools of real graphs. Registering it changes the whole process, so only `tests/gpu/device_checks.py` imports it.
"""

import contextlib
import os
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_cfd.backends.cuda import fused

os.environ["TRITON_INTERPRET"] = "1"
_setup_privateuseone_for_python_backend(rename="emulated")
torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then reaches the device through `to`
DEVICE = torch.device("emulated", 0)

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
READS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.is_nonzero.default)
EAGER = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}

counts = Counter()
"""Of "uploads", "synchronisations", "captures", "replays", and "launches" outside a graph."""
_capturing = []


def _count_transfer(kind):
    if _capturing:
        raise RuntimeError(f"{kind} are not allowed while a graph is captured")
    counts[kind] += 1


class DeviceTensor(torch.Tensor):
    """A CPU tensor, `held`, that claims to be on `DEVICE`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"DeviceTensor({self.held!r})"


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    to_device = _goes_to_device(operation, args, kwargs, from_device)
    if not (from_device or to_device):
        return operation(*args, **kwargs)
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    if operation in READS or not to_device:
        _count_transfer("synchronisations")
    elif on_host and (operation in COPIES or (operation in INDEXING and isinstance(args[0], DeviceTensor))):
        _count_transfer("uploads")
    elif from_device and any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"{operation} got tensors on two devices")
    operation = EAGER.get(operation, operation)
    held_args, held_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.held, (args, kwargs))
    if kwargs.get("device") is not None:
        held_kwargs["device"] = torch.device("cpu")
    result = operation(*held_args, **held_kwargs)
    if _capturing and not operation.is_view:
        _capturing[0].calls.append((operation, held_args, held_kwargs, result))
    elif not operation.is_view:
        counts["launches"] += 1
    if operation._schema.is_mutable:
        return args[0] if operation._schema.returns else None
    return tree_map_only(torch.Tensor, DeviceTensor, result) if to_device else result


def _goes_to_device(operation, args, kwargs, from_device):
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type == DEVICE.type
    return isinstance(args[0], DeviceTensor) if operation is aten.copy_.default else from_device


def _interpreted(name, samples, items, arrays, *constants, launch=fused._launch):
    arguments = (name, samples, items, [None if array is None else array.held for array in arrays], *constants)
    if _capturing:
        _capturing[0].calls.append((launch, arguments, {}, None))
        return
    counts["launches"] += 1
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        launch(*arguments)


class _Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        counts["replays"] += 1
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for operation, args, kwargs, result in self.calls:
                value = operation(*args, **kwargs)
                for kept, new in zip(tree_leaves(result), tree_leaves(value)):
                    if kept is not None:
                        kept.copy_(new)


@contextlib.contextmanager
def _capture(graph, **_):
    counts["captures"] += 1
    _capturing.append(graph)
    try:
        yield
    finally:
        _capturing.pop()


@contextlib.contextmanager
def emulating():
    """Within it `DEVICE` works, and stands for the current CUDA device."""
    stand_ins = {
        "CUDAGraph": _Graph,
        "graph": _capture,
        "Stream": mock.Mock,
        "current_stream": mock.Mock,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.multiple(fused, _launch=_interpreted, _triton_works=lambda device: True),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
        torch.autograd.set_multithreading_enabled(False),
        _Factories(),
    ):
        yield
