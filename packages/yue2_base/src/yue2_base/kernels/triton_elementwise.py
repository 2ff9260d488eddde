"""The work between the matrix products of a layer, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from yue2_base.kernels.triton_launch import get_launch_options
from yue2_base.operators import HeadLayout, RMSNorm

SWIGLU_BLOCK = 2048


@triton.jit
def rms_norm_kernel(x_ptr, weight_ptr, output_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * WIDTH + columns
    x = tl.load(x_ptr + offsets, columns < WIDTH, 0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, columns < WIDTH).to(tl.float32)
    tl.store(output_ptr + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, columns < WIDTH)


@triton.jit
def swiglu_kernel(gate_up_ptr, output_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up_ptr + 2 * row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up_ptr + (2 * row + 1) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(output_ptr + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit
def load_encoded_heads(head_ptrs, norm_ptr, rotary_ptr, eps, DIM: tl.constexpr):
    """RMSNorm and the rotary embedding of the heads at (heads, 1) pointers. `rotary_ptr` is one row: [cos, sin]."""
    channels = tl.arange(0, DIM)[None, :]
    x = tl.load(head_ptrs + channels).to(tl.float32)
    partners = (channels + DIM // 2) % DIM
    partners = tl.max_contiguous(tl.multiple_of(partners, (1, DIM // 2)), (1, DIM // 2))
    partner = tl.load(head_ptrs + partners).to(tl.float32) * tl.load(norm_ptr + partners).to(tl.float32)
    cos = tl.load(rotary_ptr + channels)
    sin = tl.load(rotary_ptr + DIM + channels)
    rotated = x * tl.load(norm_ptr + channels).to(tl.float32) * cos + partner * sin
    return rotated * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]


@triton.jit
def encode_heads_kernel(
    input_ptr, norm_ptr, rotary_ptr, position_ptr, output_ptr, eps,
    ROW_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    row, heads = tl.program_id(0), tl.arange(0, BLOCK_HEADS)[:, None]
    head_ptrs = input_ptr + row * ROW_STRIDE + tl.minimum(heads, HEADS - 1) * DIM
    encoded = load_encoded_heads(head_ptrs, norm_ptr, rotary_ptr + tl.load(position_ptr + row) * 2 * DIM, eps, DIM)
    tl.store(output_ptr + (row * HEADS + heads) * DIM + tl.arange(0, DIM)[None, :], encoded, heads < HEADS)


def apply_rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    """x: contiguous (rows, width)."""
    output, width = x.new_empty(x.shape), x.shape[1]
    rms_norm_kernel[(len(x),)](
        x, norm.weight, output, norm.eps, width, triton.next_power_of_2(width), **get_launch_options()
    )
    return output


def apply_swiglu(gate_up: Tensor) -> Tensor:
    """Contiguous (rows, 2 · width) → (rows, width)."""
    width = gate_up.shape[1] // 2
    output = gate_up.new_empty(len(gate_up), width)
    swiglu_kernel[(len(output), triton.cdiv(width, SWIGLU_BLOCK))](
        gate_up, output, width, SWIGLU_BLOCK, **get_launch_options()
    )
    return output


def encode_heads(heads: Tensor, norm: RMSNorm, layout: HeadLayout, rotary_table: Tensor) -> Tensor:
    """The norm and the rotary embedding of (rows, heads, dim), whose rows may be strided."""
    assert layout.encoding
    output, (row_count, head_count, head_dim) = heads.new_empty(heads.shape), heads.shape
    encode_heads_kernel[(row_count,)](
        heads, norm.weight, rotary_table, layout.encoding.rotary.positions, output, norm.eps,
        (layout.head_count + 2 * layout.kv_head_count) * head_dim, head_count, head_dim,
        triton.next_power_of_2(head_count), **get_launch_options(),
    )  # fmt: skip
    return output
