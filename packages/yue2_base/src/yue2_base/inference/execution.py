"""The ways to execute a decoder on CUDA, from the fastest to the plainest, and the capture of CUDA graphs."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec

import torch
from torch import Tensor

from yue2_base import InputError
from yue2_base.inference.decode_operators import DecodeOperators

EXECUTION_VARIABLE = "YUE2_EXECUTION"

type Step = Callable[[], Tensor]


@dataclass
class ExecutionMode:
    name: str
    uses_graph: bool = True
    uses_triton: bool = False
    uses_pdl: bool = False

    @cached_property
    def operators(self) -> DecodeOperators:
        if not self.uses_triton:
            return DecodeOperators()
        from yue2_base.kernels.triton_operators import TritonOperators

        return TritonOperators(self.uses_pdl)


def list_execution_modes(device: torch.device) -> list[ExecutionMode]:
    """The modes that a CUDA device supports, starting at the one that YUE2_EXECUTION names, if it is set."""
    if device.type != "cuda":
        return []
    modes = [
        ExecutionMode("triton-pdl-graph", uses_triton=True, uses_pdl=True),
        ExecutionMode("triton-graph", uses_triton=True),
        ExecutionMode("torch-graph"),
        ExecutionMode("torch-eager", uses_graph=False),
    ]
    names = [mode.name for mode in modes]
    if (first_name := os.environ.get(EXECUTION_VARIABLE) or names[0]) not in names:
        raise InputError(f"{EXECUTION_VARIABLE} must be one of {', '.join(names)}, not {first_name!r}")
    major_version = torch.cuda.get_device_capability(device)[0]
    has_triton = major_version >= 8 and find_spec("triton") is not None
    has_pdl = major_version >= 9 and torch.version.cuda is not None
    modes = modes[names.index(first_name) :]
    return [mode for mode in modes if (has_triton or not mode.uses_triton) and (has_pdl or not mode.uses_pdl)]


def capture_graph(step: Step) -> Step:
    """Run `step` once, which compiles its kernels, and record it. The result replays it into the same output tensor."""
    stream, graph = _get_capture_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        stream.synchronize()
        torch.cuda.empty_cache()  # The graph's pool cannot use cached blocks, nor can they be freed during capture.
        graph.capture_begin(capture_error_mode="thread_local")  # A server's other threads may use CUDA meanwhile.
        try:
            output = step()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device_index)
