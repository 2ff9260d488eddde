"""The private torch operators for matrix products on a CPU: oneDNN's on x86, and the weight-only int8 kernel.

No other module calls them. Each `supports_*` function checks the CPU and runs its operators once on a small input, so
an operator that torch has removed or changed selects the plain torch fallback.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

PACKING_ROW_COUNT = 16  # The input row count for which oneDNN chooses the packed layout.
PROBE_SIZE = 32
ZERO_POINT = 128  # Of the uint8 input of `apply_int8_linear`.


@cache
def supports_onednn_matmul(dtype: torch.dtype) -> bool:
    """Whether the CPU multiplies `dtype` natively, and `pack_weight` and `apply_linear` work in it."""
    capabilities = torch.cpu.get_capabilities()
    feature = {torch.float32: "avx2", torch.bfloat16: "avx512_bf16", torch.float16: "amx_fp16"}.get(dtype)
    if not (feature and capabilities.get(feature) and torch.backends.mkldnn.is_available()):
        return False
    return _probe_matmul(lambda ones: apply_linear(ones.to(dtype), pack_weight(ones.to(dtype))))


@cache
def supports_vnni() -> bool:
    """Whether `apply_int8_linear` works, and the CPU has VNNI, without which its 16-bit partial sums can saturate."""
    capabilities = torch.cpu.get_capabilities()
    if not (
        supports_onednn_matmul(torch.float32) and (capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))
    ):
        return False
    return _probe_matmul(
        lambda ones: apply_int8_linear(
            (ones + ZERO_POINT).byte(), pack_int8_weight(ones.char()), ones[0], torch.zeros_like(ones[0]).long()
        )
    )


@cache
def supports_weight_only_int8() -> bool:
    return _probe_matmul(lambda ones: apply_weight_only_int8_linear(ones, ones.char(), ones[0]))


def _probe_matmul(multiply: Callable[[Tensor], Tensor]) -> bool:
    """Whether `multiply` returns the square of a matrix of ones."""
    try:
        return bool((multiply(torch.ones(PROBE_SIZE, PROBE_SIZE, device="cpu")) == PROBE_SIZE).all())
    except Exception:  # A missing operator raises AttributeError, and a changed one RuntimeError or TypeError.
        return False


def pack_weight(weight: Tensor) -> Tensor:
    """A copy of an (out, in) weight in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, PACKING_ROW_COUNT)


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Literal["none", "sigmoid"] = "none"
) -> Tensor:
    """`F.linear` for a plain or packed `weight`. `activation` is applied before the output is rounded."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


def pack_int8_weight(weight: Tensor) -> Tensor:
    """A copy of an (out, in) int8 weight in the layout of `apply_int8_linear`."""
    return torch.ops.onednn.qlinear_prepack(weight, [1, weight.shape[1]])


def apply_int8_linear(x: Tensor, packed_weight: Tensor, scale: Tensor, zero_points: Tensor) -> Tensor:
    """(rows, in) uint8 `x` → float32 (rows, out). `scale` and `zero_points` are the weight's, one for each output."""
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, ZERO_POINT, packed_weight, scale, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def apply_weight_only_int8_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """(rows, in) → (rows, out) for an int8 `weight` whose input width is a multiple of 16."""
    # The kernel is fast only in bfloat16, whose rounding error is less than that of the weights.
    return torch._weight_int8pack_mm(x.bfloat16().contiguous(), weight, scale.bfloat16()).to(x.dtype)
