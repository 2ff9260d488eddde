"""Adapter files, ours and the community's. A checkpoint is read as if they were merged, so they cost nothing to run."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from yue2_base import InputError
from yue2_base.checkpoints import Checkpoint
from yue2_base.files import read_json

Change = Callable[[Tensor], Tensor]

ROLES = {
    "down": r"lora_A(\.default)?(\.weight)?|lora_down\.weight|A",
    "up": r"lora_B(\.default)?(\.weight)?|lora_up\.weight|B",
    **{role: role for role in ("alpha", "diff", "diff_b", "weight", "bias")},
}
LAYER = re.compile(r"(text_encoders\.|diffusion_model\.)?(?:model\.)?(layers\.\d+)\.(.+)")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
REPLACEABLE = ("vae2llm", "llm2vae")
ACOUSTIC = re.compile(r"nar_|vae2llm|llm2vae|time_embedder")


@dataclass(frozen=True)
class Adapted(Checkpoint):
    base: Checkpoint
    changes: dict[str, list[Change]]

    def read(self, name: str) -> Tensor:
        tensor = self.base.read(name)
        for change in self.changes.get(name, ()):
            tensor = change(tensor.float())
        return tensor


def adapted(base: Checkpoint, path: Path, token_strength: float, acoustic_strength: float) -> Adapted:
    """Every tensor of the file must fit."""
    modules, metadata = _grouped(path)
    changes: dict[str, list[Change]] = defaultdict(list)
    for module, parts in modules.items():
        for name, change in _changes(module, parts, base, partial(_scale, path, metadata), path):
            if strength := acoustic_strength if ACOUSTIC.search(name) else token_strength:
                changes[name].append(partial(change, strength=strength))
    return Adapted(base.folder, base, dict(changes))


def _grouped(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, str]]:
    """Each module's tensors by their roles, and the file's metadata."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    if not path.is_file():
        raise InputError(f"there is no adapter file {path}")
    try:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                name = re.sub(r"^(base_model\.model\.|adapters\.)+", "", key.replace("-", "."))
                matches = ((role, re.fullmatch(rf"(.+?)\.(?:{ending})", name)) for role, ending in ROLES.items())
                role, match = next(((role, match) for role, match in matches if match), ("", None))
                if not match:
                    raise InputError(f"{path} has {key}, which is no part of a LoRA adapter")
                modules[match[1]][role] = file.get_tensor(key).clone()
                if not modules[match[1]][role].isfinite().all():
                    raise InputError(f"{path} is damaged: {key} is not finite")
            metadata = file.metadata() or {}
    except SafetensorError:
        raise InputError(f"{path} is not a whole safetensors file; pickles are never loaded") from None
    if not modules:
        raise InputError(f"{path} holds no tensors")
    return modules, metadata


def _changes(
    module: str, parts: dict[str, Tensor], base: Checkpoint, scale: Callable[[int], float], path: Path
) -> Iterator[tuple[str, Any]]:
    """Released names, each with a function of the tensor and the strength."""
    names = _released_names(module)
    shapes = [entry.shape for name in names if (entry := base.contents.get(f"{name}.weight"))]
    if len(shapes) < len(names):
        raise InputError(f"{path} adapts {module}, which matches nothing in the model")
    if ("down" in parts) != ("up" in parts) or parts.keys() == {"alpha"}:
        raise InputError(f"{path} lacks one of the two factors of {module}")
    rows, rank = [0, *accumulate(shape[0] for shape in shapes)], parts.get("down", Tensor([])).numel() // shapes[0][-1]
    whole = (rows[-1], *shapes[0][1:])
    fitting = {"down": (rank, whole[-1]), "up": (whole[0], rank), "diff": whole}
    fitting |= {"diff_b": whole[:1]} if f"{names[0]}.bias" in base.contents else {}
    fitting |= {"weight": whole, "bias": whole[:1]} if names[0] in REPLACEABLE else {}
    for role, tensor in parts.items():
        if tuple(tensor.shape) != fitting.get(role) and not (role == "alpha" and tensor.numel() == 1):
            raise InputError(f"{path} does not fit the model: {module} has a {role} of shape {tuple(tensor.shape)}")
    for name, own in zip(names, map(slice, rows, rows[1:]), strict=True):
        for role, kind in {"weight": "weight", "bias": "bias"}.items():
            if role in parts:
                yield f"{name}.{kind}", partial(_towards, parts[role])
        for role, kind in {"diff": "weight", "diff_b": "bias"}.items():
            if role in parts:
                yield f"{name}.{kind}", partial(_plus, parts[role][own])
        if "up" in parts:
            factor = float(parts["alpha"]) / rank if "alpha" in parts else scale(rank)
            yield f"{name}.weight", partial(_plus_product, factor, parts["up"][own], parts["down"])


def _released_names(module: str) -> list[str]:
    """ComfyUI tells the experts apart by a prefix, and fuses projections."""
    if not (match := LAYER.fullmatch(module)):
        return [re.sub(r"^(diffusion_model\.)?(model\.(?=vae2llm|llm2vae))?", "", module)]
    prefix, layer, inner = match.groups()
    block, dot, last = inner.rpartition(".")
    expert = "nar_" if prefix == "diffusion_model." and not inner.startswith("nar_") else ""
    return [f"model.{layer}.{expert}{block}{dot}{name}" for name in FUSED.get(last, (last,))]


def _scale(path: Path, metadata: dict[str, str], rank: int) -> float:
    """Alpha over the rank, from the file's metadata or else the configuration beside it; without an alpha, 1."""
    beside = path.with_name("adapter_config.json")
    for settings in (metadata, read_json(beside) if beside.is_file() else {}):
        if (alpha := settings.get("lora_alpha", settings.get("alpha"))) is not None:
            try:
                return float(alpha) / (math.sqrt(rank) if str(settings.get("use_rslora")).lower() == "true" else rank)
            except TypeError, ValueError:
                raise InputError(f"the alpha of {path} must be a number, not {alpha!r}") from None
    return 1.0


def _towards(replacement: Tensor, weight: Tensor, strength: float) -> Tensor:
    return weight.lerp(replacement.float(), strength)


def _plus(delta: Tensor, weight: Tensor, strength: float) -> Tensor:
    return weight.add(delta.float(), alpha=strength)


def _plus_product(scale: float, up: Tensor, down: Tensor, weight: Tensor, strength: float) -> Tensor:
    return weight.addmm(up.float(), down.float(), alpha=scale * strength)
