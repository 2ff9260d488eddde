"""Linear layers for inference, on the fastest kernel of each device. On x86 that is oneDNN with packed weights."""

import threading
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_base.kernels import onednn
from yue2_base.kernels.onednn import supports_onednn_matmul, supports_vnni, supports_weight_only_int8
from yue2_base.kernels.row_bags import RowBags

STREAM_COUNT = 4  # Parts of a weight that are read together. One does not saturate the hardware prefetcher.
MEMORY_BOUND_ROWS = 16  # A matrix product with more input rows is compute-bound.
MAX_EMULATED_ROWS = 3  # On x86, each row in emulated half precision costs a third of upcasting the weight.
CHUNK_ROWS = 512  # Enough for peak throughput, while the chunk fits in the CPU cache.
UPCAST_CHUNK_ELEMENTS = 2**21  # Of a half-precision weight, so that its float32 copy fits in the CPU cache.
BLOCK_OUTPUTS = 64  # Their float32 sums fit in the AVX2 registers.
MIN_SINGLE_ROW_ELEMENTS = 2**18  # A model with smaller weights stays in the CPU cache.
DEQUANTIZED_VALUES = 2**24  # Of an int8 weight at a time: a whole head would exceed a small memory budget.
FUSED_NAME = "fused_proj"

_thread_state = threading.local()


def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on the CPU, for a plain or a packed weight."""
    if supports_onednn_matmul(x.dtype):
        return onednn.apply_linear(x, weight, bias)
    max_rows = MAX_EMULATED_ROWS if supports_onednn_matmul(torch.float32) else MEMORY_BOUND_ROWS
    if x.dtype == torch.float32 or x.numel() <= max_rows * x.shape[-1]:
        return F.linear(x, weight, bias)
    # Emulated half precision is several times slower than float32, in which it accumulates anyway.
    float_x, chunks = x.float(), weight.split(max(1, UPCAST_CHUNK_ELEMENTS // weight.shape[1]))
    chunk_dtype = x.dtype if bias is None else torch.float32  # The output is rounded once.
    buffer = _get_upcast_buffer(chunks[0].shape)
    outputs = [cpu_linear(float_x, buffer[: len(chunk)].copy_(chunk)).to(chunk_dtype) for chunk in chunks]
    output = torch.cat(outputs, dim=-1)
    return (output if bias is None else output + bias).to(x.dtype)


def _get_upcast_buffer(shape: torch.Size) -> Tensor:
    """One for each thread. glibc would return a new one to the system after each use, which costs page faults."""
    if len(getattr(_thread_state, "upcast_buffer", ())) < shape.numel():
        with torch.inference_mode(False):
            _thread_state.upcast_buffer = torch.empty(shape.numel(), dtype=torch.float32, device="cpu")
    return _thread_state.upcast_buffer[: shape.numel()].view(shape)


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """The autocast dtype if autocast is enabled, and otherwise the dtype of `weight`."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class Linear(nn.Linear):
    """A trainable `nn.Linear` that uses `cpu_linear` without gradients. It casts its input to its compute dtype."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = get_compute_dtype(self.weight)
        x, weight, bias = x.to(dtype), self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)
        return (cpu_linear if x.is_cpu and not torch.is_grad_enabled() else F.linear)(x, weight, bias)


class LayerNorm(nn.LayerNorm):
    """Computes in float32, regardless of the dtypes of its input and weights."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


class PackedLinear(nn.Module):
    """A frozen `Linear` on the CPU. Its state dict is that of the layer that it replaces."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.packed_weight = onednn.pack_weight(weight) if supports_onednn_matmul(weight.dtype) else weight.clone()
        self.bias = None if bias is None else nn.Parameter(bias.clone(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return cpu_linear(x.to(self.packed_weight.dtype), self.packed_weight, self.bias)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.packed_weight.to_dense()
        super()._save_to_state_dict(destination, prefix, keep_vars)


class SingleRowLinear(nn.Module):
    """A `PackedLinear` with a second copy of its weight, in blocks of outputs, which one input row reads faster."""

    def __init__(self, layer: PackedLinear) -> None:
        super().__init__()
        self.layer, weight = layer, layer.packed_weight.to_dense()
        self.output_count, input_count = weight.shape
        blocks = F.pad(weight, (0, 0, 0, -len(weight) % BLOCK_OUTPUTS)).view(-1, BLOCK_OUTPUTS, input_count)
        # Consecutive inputs are stored in different streams.
        indices = torch.arange(len(blocks) * input_count).view(len(blocks), STREAM_COUNT, -1).mT.flatten(1)
        self.table = blocks.unflatten(2, (-1, STREAM_COUNT)).permute(0, 3, 2, 1).contiguous().view(-1, BLOCK_OUTPUTS)
        self.bags, self.block_count = RowBags(indices), len(blocks)

    def forward(self, x: Tensor) -> Tensor:
        """x: (rows, in)."""
        if len(x) > 1:
            return self.layer(x)
        output = self.bags.sum_rows(self.table, x.to(self.table.dtype).expand(self.block_count, -1)).view(1, -1)
        if self.output_count % BLOCK_OUTPUTS:
            output = output[:, : self.output_count]
        return output if self.layer.bias is None else output.add_(self.layer.bias)


def optimize_for_single_rows(layer: nn.Module) -> nn.Module:
    """`layer`, as a `SingleRowLinear` where that is faster: a large one, on x86 without half-precision products."""
    if not isinstance(layer, PackedLinear) or not supports_onednn_matmul(torch.float32):
        return layer
    is_large = (
        layer.packed_weight.numel() >= MIN_SINGLE_ROW_ELEMENTS and layer.packed_weight.shape[1] % STREAM_COUNT == 0
    )
    return SingleRowLinear(layer) if is_large and not supports_onednn_matmul(torch.bfloat16) else layer


class FusableProjections(nn.Module):
    """A module whose linear layers `projection_names` read the same input. A frozen copy runs them as one layer.

    Its state dict keeps the separate names.
    """

    projection_names: ClassVar[tuple[str, ...]]

    @property
    def projections(self) -> list[nn.Module]:
        """Layers whose concatenated outputs are those of `projection_names`."""
        return [getattr(self, name) for name in ((FUSED_NAME,) if hasattr(self, FUSED_NAME) else self.projection_names)]

    def fuse_projections(self, fused: nn.Module, output_counts: list[int]) -> None:
        for name in self.projection_names:
            delattr(self, name)
        self.add_module(FUSED_NAME, fused)
        self.register_state_dict_post_hook(partial(_split_fused_state, output_counts))


def _split_fused_state(
    output_counts: list[int], module: FusableProjections, state: dict[str, Tensor], prefix: str, metadata: Any
) -> None:
    for tensor_name in ("weight", "bias"):
        if (fused := state.pop(f"{prefix}{FUSED_NAME}.{tensor_name}", None)) is not None:
            for name, rows in zip(module.projection_names, fused.split(output_counts), strict=True):
                state[f"{prefix}{name}.{tensor_name}"] = rows


def frozen_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """An inference-only `Linear` whose `weight` is packed once, which single-row calls could not amortize."""
    if weight.is_cpu:
        return PackedLinear(weight, bias)
    with torch.device("meta"):
        linear = Linear(weight.shape[1], len(weight), bias is not None).requires_grad_(False)
    linear.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return linear


def frozen_copy[AnyModule: nn.Module](module: AnyModule, dtype: torch.dtype | None = None) -> AnyModule:
    """The module with each `Linear` frozen and fused, by default in its compute dtype. Other modules are shared."""

    def freeze_layers(layers: list[Any]) -> nn.Module:
        weight = concatenate([layer.weight.detach() for layer in layers]).to(
            dtype or get_compute_dtype(layers[0].weight)
        )
        bias = None if layers[0].bias is None else concatenate([layer.bias.detach() for layer in layers]).to(weight)
        return frozen_linear(weight, bias)

    leaves: dict[int, Any] = {id(leaf): leaf for leaf in module.modules() if not any(leaf.children())}
    copy = deepcopy(module, leaves)
    for parent in list(copy.modules()):
        projections: list[Any] = parent.projections if isinstance(parent, FusableProjections) else []
        if isinstance(parent, FusableProjections) and len(projections) > 1 and isinstance(projections[0], Linear):
            parent.fuse_projections(freeze_layers(projections), [layer.out_features for layer in projections])
        for name, child in list(parent.named_children()):
            if isinstance(child, Linear):
                parent.add_module(name, freeze_layers([child]))
    return copy


def concatenate(tensors: list[Tensor]) -> Tensor:
    """As `torch.cat`, but a single tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def apply_in_row_chunks(module: nn.Module, x: Tensor, *arguments: Any) -> Tensor:
    """`module(x, *arguments)`, for a module that maps each (…, width) row independently through a wider hidden layer.

    On a CPU, large inputs run in chunks of CHUNK_ROWS, so that the hidden activations cause no page faults.
    """
    if not x.is_cpu or torch.is_grad_enabled() or x.numel() <= 4 * CHUNK_ROWS * x.shape[-1]:
        return module(x, *arguments)
    if any(child._forward_hooks or child._forward_pre_hooks for child in module.modules()):  # Hooks expect all rows.
        return module(x, *arguments)
    frozen_module = frozen_copy(module)
    outputs = [frozen_module(chunk, *arguments) for chunk in x.flatten(0, -2).split(CHUNK_ROWS)]
    return torch.cat(outputs).unflatten(0, x.shape[:-1])


class Int8Linear(nn.Module):
    """A frozen `nn.Linear` with weight-only int8 quantization, and one scale for each output channel."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, device: torch.device | None = None) -> None:
        """`weight` moves to `device` in chunks, so that it is never there as a whole in its own dtype."""
        super().__init__()
        device = device or weight.device
        self.scale = torch.empty(len(weight), dtype=torch.float32, device=device)
        self.quantized_weight = torch.empty_like(weight, dtype=torch.int8, device=device)
        chunks = (tensor.split(CHUNK_ROWS) for tensor in (weight, self.scale, self.quantized_weight))
        for rows, scales, quantized_rows in zip(*chunks, strict=True):
            rows = rows.to(device)
            scales.copy_(rows.abs().amax(dim=1).float().clamp_(min=1e-30) / 127)
            quantized_rows.copy_((rows / scales[:, None]).round_())
        self.bias = None if bias is None else bias.to(device, copy=True)
        self.is_packed = device.type == "cpu" and supports_vnni()
        if self.is_packed:
            self.quantized_weight = onednn.pack_int8_weight(self.quantized_weight)
            self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        has_int32_view = device.type == "cpu" and not self.is_packed and weight.shape[1] % 4 == 0
        self.int32_view = self.quantized_weight.view(torch.int32) if has_int32_view else None  # For `cpu_decode`.

    def forward(self, x: Tensor) -> Tensor:
        """x: (rows, in)."""
        if self.is_packed:
            output = self._multiply_packed(x.float()).to(x.dtype)
        elif x.is_cpu and len(x) <= MEMORY_BOUND_ROWS and x.shape[1] % 16 == 0 and supports_weight_only_int8():
            output = onednn.apply_weight_only_int8_linear(x, self.quantized_weight, self.scale)
        else:
            linear, row_count = cpu_linear if x.is_cpu else F.linear, max(1, DEQUANTIZED_VALUES // x.shape[1])
            chunks = zip(self.quantized_weight.split(row_count), self.scale.to(x.dtype).split(row_count), strict=True)
            output = torch.cat([linear(x, rows * scales[:, None]) for rows, scales in chunks], dim=-1)
        return output if self.bias is None else output + self.bias

    def _multiply_packed(self, x: Tensor) -> Tensor:
        """One 8-bit input would lose the small channels beside an outlier, so its rounding error is a second row."""
        input_scale = x.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30).div_(127)
        scaled = x / input_scale
        rounded = scaled.round()
        digits = torch.cat([rounded, scaled.sub_(rounded).mul_(254)]).add_(onednn.ZERO_POINT + 0.5).to(torch.uint8)
        high, low = onednn.apply_int8_linear(digits, self.quantized_weight, self.scale, self.zero_points).chunk(2)
        return high.add_(low, alpha=1 / 254).mul_(input_scale)
