"""Linear layers on CUDA: a fused matrix-vector kernel for a few rows, and a matrix kernel for int8 weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from yue2_base.kernels.triton_launch import get_launch_options, launch_next_kernel, wait_for_inputs
from yue2_base.operators import Activation, RMSNorm

MAX_GEMV_ROWS = 4  # Beyond it, tensor cores are faster.
MAX_BLOCK_K = 2048
TILE_BYTES = 2**15  # Of the weights that one program keeps in registers.


class LinearWeights(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    scale: Tensor | None  # (outputs,), if `weight` is int8.
    bias: Tensor | None


@triton.jit
def convert_to_float32(weights):
    if weights.dtype == tl.int8:
        # Placing the integer in the mantissa of 1.5 · 2²³ is faster than the conversion instruction.
        return (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:  # noqa: RET505  Triton compiles code after a return.
        return weights.to(tl.float32)


@triton.jit
def gemv_kernel(
    x_ptr, norm_ptr, weight_ptr, scale_ptr, bias_ptr, residual_ptr, output_ptr, eps,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program keeps BLOCK_N rows of the weight in registers, and multiplies them with every row of x."""
    launch_next_kernel(PDL)
    lanes = tl.arange(0, BLOCK_N)
    if ACTIVATION == "swiglu":  # The weight is [gate; up], and a tile alternates their rows.
        outputs = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        weight_rows = tl.minimum(tl.program_id(0) * (BLOCK_N // 2) + lanes // 2, N - 1) + lanes % 2 * N
    else:
        outputs = tl.program_id(0) * BLOCK_N + lanes
        weight_rows = tl.minimum(outputs, N - 1)
    CHUNKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    tiles = ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        # Eight values for each thread, as for x: int8 would take sixteen, and x would pass through shared memory.
        pointers = tl.max_contiguous(weight_ptr + weight_rows[:, None] * K + columns, (1, 8))
        tiles += (tl.load(pointers, columns < K, 0, eviction_policy="evict_first"),)
    if scale_ptr is not None:
        scales = tl.load(scale_ptr + weight_rows)
    wait_for_inputs(PDL)
    for row in tl.static_range(ROWS):
        products = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        squares = tl.zeros((1, BLOCK_K), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            columns = chunk * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(x_ptr + row * K + columns, columns < K, 0).to(tl.float32)
            if norm_ptr is not None:
                squares += x * x
                x *= tl.load(norm_ptr + columns, columns < K, 0).to(tl.float32)
            products += convert_to_float32(tiles[chunk]) * x
        y = tl.sum(products, 1)
        if norm_ptr is not None:
            y *= tl.rsqrt(tl.sum(squares) / K + eps)
        if scale_ptr is not None:
            y *= scales
        if bias_ptr is not None:
            y += tl.load(bias_ptr + weight_rows).to(tl.float32)
        if ACTIVATION == "swiglu":
            gate, up = tl.split(tl.reshape(y, (BLOCK_N // 2, 2)))
            y = gate * tl.sigmoid(gate) * up
        if ACTIVATION == "gelu":
            y *= 0.5 + 0.5 * tl.erf(y * 0.5**0.5)
        if residual_ptr is not None:
            y += tl.load(residual_ptr + row * N + outputs, outputs < N).to(tl.float32)
        tl.store(output_ptr + row * N + outputs, y, outputs < N)


@triton.jit(do_not_specialize=["row_count"])
def int8_matmul_kernel(
    x_ptr, weight_ptr, scale_ptr, output_ptr, row_count, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, which tensor cores read from registers, where it is converted."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    products = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        weights = tl.load(weight_ptr + outputs * K + columns[None, :], (outputs < N) & (columns[None, :] < K), 0)
        x = tl.load(x_ptr + rows * K + columns[:, None], (rows < row_count) & (columns[:, None] < K), 0)
        products = tl.dot(weights.to(x.dtype), x, products, input_precision="ieee")
    products *= tl.load(scale_ptr + outputs, outputs < N)
    tl.store(output_ptr + rows * N + outputs, products, (rows < row_count) & (outputs < N))


def select_gemv_tile(weight: Tensor, row_count: int) -> tuple[int, int]:
    """The weight rows of one program, and its warps."""
    row_bytes = triton.next_power_of_2(weight.shape[1]) * 2
    return min(max(2, TILE_BYTES // row_bytes), 64), 4


def apply_gemv(
    x: Tensor,
    weights: LinearWeights,
    norm: RMSNorm | None,
    activation: Activation | None,
    residual: Tensor | None,
    use_pdl: bool,
) -> Tensor:
    """As `Operators.linear`, in one kernel, for contiguous (rows, inputs) with at most MAX_GEMV_ROWS rows."""
    weight_row_count, input_count = weights.weight.shape
    output_count = weight_row_count // 2 if activation == "swiglu" else weight_row_count
    output_dtype = x.dtype if weights.scale is not None else weights.weight.dtype
    output = x.new_empty(len(x), output_count, dtype=output_dtype if residual is None else residual.dtype)
    block_n, warp_count = select_gemv_tile(weights.weight, len(x))
    gemv_kernel[(triton.cdiv(weight_row_count, block_n),)](
        x, norm and norm.weight, *weights, residual, output, norm.eps if norm else 0.0,
        output_count, input_count, len(x), activation,
        block_n, min(triton.next_power_of_2(input_count), MAX_BLOCK_K), use_pdl,
        **get_launch_options(use_pdl, warp_count),
    )  # fmt: skip
    return output


def select_matmul_tile(x: Tensor, weight: Tensor) -> tuple[int, int, int, int, int]:
    """BLOCK_M, BLOCK_N, BLOCK_K, warps and pipeline stages. Narrow tiles spread a small batch over the whole GPU."""
    if x.dtype == torch.float32:
        return 16, 32, 32, 4, 2
    if len(x) > 64:
        return 64, 128, 64, 4, 3
    return 32, 16 if len(weight) <= 2048 else 32, 256, 4, 4


def apply_int8_matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """x @ (weight · scale)ᵀ for contiguous (rows, inputs), without a dequantized copy of the weight."""
    output = x.new_empty(len(x), len(weight))
    block_m, block_n, block_k, warp_count, stage_count = select_matmul_tile(x, weight)
    int8_matmul_kernel[(triton.cdiv(len(x), block_m), triton.cdiv(len(weight), block_n))](
        x, weight, scale, output, len(x), *weight.shape, block_m, block_n, block_k,
        **get_launch_options(False, warp_count, stage_count),
    )  # fmt: skip
    return output
