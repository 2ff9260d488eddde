"""One probing study: features once, a probe for each candidate layer, and the test of the best on validation."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mert2.config import MERT2Config
from mert2.features import layer_numbers
from mert2.model import MERT2, download_options
from mert2.probes import fitting
from mert2.probes.cache import FeatureCache
from mert2.probes.data import SPLITS, Clip, read_clips, with_splits
from mert2.probes.fitting import Example
from mert2.probes.presets import PRESETS, SEED, Setting
from mert2.probes.tasks import TASKS, Task
from mert2.tokenizer import SemanticTokenizer
from yue2_base import InputError, commands
from yue2_base.checkpoints import CONFIG
from yue2_base.devices import dtype_name
from yue2_base.files import read_json, require_writable

logger = logging.getLogger(__name__)

Splits = dict[str, list[tuple[Path, torch.Tensor]]]


def probe(
    data: Path,
    task_name: str,
    model: str | Path,
    cache: Path,
    *,
    columns: Sequence[str] = (),
    layers: Sequence[int] | str | None = None,
    learning_rate: float | None = None,
    seed: int = SEED,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """`task_name` is a task or a preset. `layers` are candidates, or "all". `options` go to `from_pretrained`."""
    kind, presets = PRESETS.get(task_name, (task_name, {}))
    if kind not in TASKS:
        raise InputError(f"there is no task {task_name}; choose from {', '.join([*TASKS, *PRESETS])}")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise InputError(f"the learning rate must be above 0, not {learning_rate}")
    clips, columns = read_clips(data, kind, columns)
    task = TASKS[kind]([clip.labels for clip in clips], columns, data if data.is_dir() else data.parent)
    clips = with_splits(clips, task.strata(), seed)
    _splits(clips, task, {})  # Before any long work.
    require_writable(cache)

    encoder = _encoder(model, progress, options)
    config, default = encoder.config, _setting(presets, encoder.config, layers)
    candidates = _candidates(default.layers if layers is None else layers, config.num_hidden_layers)
    learning_rate = learning_rate or default.learning_rate
    assert encoder.checkpoint
    origin = encoder.checkpoint.fingerprint(progress=progress) | {"dtype": dtype_name(options.get("dtype", "float32"))}
    features, failed = FeatureCache(cache, not task.step_rate, task.excerpt_seconds, origin), {}
    needed = sorted({layer for candidate in candidates.values() for layer in candidate})
    for path, error in features.fill(encoder, [clip.path for clip in clips], needed, progress):
        failed[str(path)] = commands.describe(error)
        logger.error(f"error: {failed[str(path)]}")
    splits, device = _splits(clips, task, failed), encoder.device

    def examples(split: str, name: int | str) -> list[Example]:
        return [Example(features.read(path, candidates[name]), target) for path, target in splits[split]]

    fitted = {}
    steps_per_frame = round((task.step_rate or config.frame_rate) / config.frame_rate)
    with commands.progress("probe", len(candidates) * fitting.EPOCHS, "epochs", progress) as advance:
        for name in candidates:
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                torch.manual_seed(seed)
                train = examples("train", name)
                network = fitting.Probe(train, config.hidden_size, task.size, steps_per_frame).to(device)
                fitted[name] = fitting.fit(network, task, train, examples("validation", name), learning_rate, advance)
    chosen, best = max(fitted.items(), key=lambda entry: entry[1].score)
    return {
        "task": kind,
        "layer": chosen,
        "learning_rate": learning_rate,
        "epoch": best.epoch,
        "recordings": {split: len(members) for split, members in splits.items()},
        "validation": {str(name): _rounded(each.validation) for name, each in fitted.items()},
        "test": _rounded(fitting.evaluate(best.probe, task, examples("test", chosen))),
        "failed": failed,
    }


def _splits(clips: list[Clip], task: Task, failed: dict[str, str]) -> Splits:
    usable = [(clip, target) for clip, target in zip(clips, task.targets, strict=True) if str(clip.path) not in failed]
    splits = {split: [(clip.path, target) for clip, target in usable if clip.split == split] for split in SPLITS}
    for split, members in splits.items():
        task.check([target for _, target in members], split)
    return splits


def _encoder(name: str | Path, progress: bool, options: dict[str, Any]) -> MERT2:
    """Its blocks are read only if some features are missing."""
    checkpoint = MERT2.find(name, progress, **download_options(options))
    is_tokenizer = read_json(checkpoint.file(CONFIG)).get("model_type") == SemanticTokenizer.model_type
    kind = SemanticTokenizer if is_tokenizer else MERT2
    return kind.from_pretrained(checkpoint, defer=["layers"], progress=progress, **options)


def _setting(presets: dict[str, Setting], config: MERT2Config, layers: object) -> Setting:
    is_released = config.variant in presets and config.num_hidden_layers == MERT2Config.num_hidden_layers
    if presets and not is_released and layers is None:
        raise InputError("a preset knows the best layer only for the 24-layer 30s and full-song models; give --layers")
    return presets[config.variant] if is_released else Setting([config.num_hidden_layers])


def _candidates(layers: Sequence[int] | str, deepest: int) -> dict[int | str, Sequence[int]]:
    numbers = layer_numbers(layers, deepest)
    return {"all": numbers} if layers == "all" else {layer: [layer] for layer in numbers}


def _rounded(measures: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in measures.items()}
