"""CUDA graph capture, imitated on a CPU.

One step's operators and kernel launches are recorded with their tensors and Python scalars frozen, and then replayed.
As on a GPU, a stale address or a length that was read on the host then changes the result.
"""

import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided")
HOST_TRANSFERS = ("lift_fresh", "item", "is_nonzero", "_local_scalar_dense")
HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostReadError(AssertionError):
    pass


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        with self:  # In inference mode, composite operators such as `reshape` arrive whole.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        indices = args[1] if name in ("index", "index_put_") else None
        has_static_shape = indices and not any(index is not None and index.dtype == torch.bool for index in indices)
        if name in HOST_TRANSFERS or (HOST_READ_TAGS & set(operator.tags) and not has_static_shape):
            raise HostReadError(f"{operator} cannot be captured")
        result = operator(*args, **kwargs)
        if not (operator.is_view or name in ALLOCATIONS or name == "_unsafe_view"):
            self.launches.append((name, partial(replay_operator, operator, args, kwargs, result)))
        return result

    def __call__(self):
        for _, launch in self.launches:
            launch()
        return self.output


def replay_operator(operator, args, kwargs, recorded_result):
    for recorded, new in zip(tree_leaves(recorded_result), tree_leaves(operator(*args, **kwargs)), strict=True):
        if isinstance(recorded, torch.Tensor) and recorded is not new:
            recorded.copy_(new)


@contextmanager
def record_kernel_launches(graph):
    """As in a real capture, the kernels do not run."""
    if not (interpreter := sys.modules.get("triton.runtime.interpreter")):  # No kernel has been defined.
        yield
        return
    run = interpreter.InterpretedFunction.run

    def record(kernel, *args, **kwargs):
        with _disable_current_modes():
            graph.launches.append((kernel.fn.__name__, partial(run, kernel, *args, **kwargs)))

    with patch.object(interpreter.InterpretedFunction, "run", record):
        yield


def capture_graph(step):
    """Replaces `yue2_base.inference.execution.capture_graph`."""
    step()
    graph = RecordedGraph()
    with record_kernel_launches(graph), graph:
        graph.output = step()
    return graph
