"""The frozen encoders whose views of a recording the targets must both explain (§3.1 of the paper).

A teacher turns (samples,) at 24 kHz into (frames, width) features at 25 Hz.
"""

import os
from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2.training import spectra
from mert2.training.spectra import FRAME_SAMPLES, RATE
from yue2_base import InputError, commands
from yue2_base.checkpoints import CONFIG, Checkpoint
from yue2_base.extras import install_command
from yue2_base.files import read_json

Teacher = Callable[[Tensor], Tensor]

SPECTRA: dict[str, Teacher] = {"cqt": spectra.cqt, "mel": spectra.mel}
WINDOW_FRAMES = 750  # Whisper's family takes 30 s, and MuQ trained on as much.
SPEECH_RATE = 16_000


def load_teacher(name: str, device: torch.device, **hub: Any) -> Teacher:
    """`name` is cqt, mel, or MODEL:LAYER: a folder or Hub repo, and its layer counted from one (default: the last)."""
    if name in SPECTRA:
        return SPECTRA[name]
    model, layer = _parts(name)
    if "/" not in model and not Path(model).exists():
        raise InputError(f"there is no teacher {name}; choose {', '.join(SPECTRA)}, a folder or a Hub repo")
    checkpoint = Checkpoint.find(model, ["preprocessor_config.json"], **hub)
    checkpoint.weight_files()  # Without them, the makers' loaders would turn to pickles.
    settings = read_json(checkpoint.file(CONFIG))
    kind = "muq" if "w2v2_config" in settings else settings.get("model_type")
    if kind not in ENCODERS:
        raise InputError(f"the teacher {model} is a {kind!r} model, not one of {', '.join(ENCODERS)}")
    try:
        encoder = ENCODERS[kind](checkpoint)
    except ImportError as error:
        raise InputError(f"the teacher {model} needs {error.name}: {install_command('mert2', 'teachers')}") from None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the teacher {model}: {commands.describe(error)}") from None
    depth = len(encoder.layers)
    if not 1 <= int(layer or depth) <= depth:
        raise InputError(f"the teacher {model} has the layers 1 to {depth}, not {layer}")
    del encoder.layers[int(layer or depth) :]
    return partial(_aligned, encoder.to(device).eval())


def portable_name(name: str) -> str:
    """One that means the same from any working folder."""
    folder = Path(os.path.expanduser(model := _parts(name)[0]))  # noqa: PTH111
    return name.replace(model, str(folder.resolve()), 1) if name not in SPECTRA and folder.is_dir() else name


def _parts(name: str) -> tuple[str, str | None]:
    model, _, layer = name.rpartition(":")
    return (model, layer) if model and layer.isdecimal() else (name, None)


def _aligned(encoder: nn.Module, waveform: Tensor) -> Tensor:
    """Encode equal pieces, and average the encoder's frames, whatever their rate, onto ours."""
    frames = len(waveform) // FRAME_SAMPLES
    pieces = waveform[: frames * FRAME_SAMPLES].view(frames, -1).tensor_split(ceil(frames / WINDOW_FRAMES))
    return torch.cat([F.adaptive_avg_pool1d(encoder(piece.flatten()).T.float(), len(piece)).T for piece in pieces])


class MuQ(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        import muq

        super().__init__()
        self.network = muq.MuQ.from_pretrained(checkpoint.folder, strict=True).model
        self.network.conformer.config._attn_implementation = "eager"  # muq's own configuration names none.
        self.network.conformer.layer_norm = nn.Identity()  # It belongs to the last layer alone.
        self.layers = self.network.conformer.layers

    def forward(self, waveform: Tensor) -> Tensor:
        """Not muq's own call, which asks for hidden states that transformers 5 no longer returns."""
        (mel,) = self.network.normalize(self.network.preprocessing(waveform[None], ["melspec_2048"])).values()
        return self.network.conformer(self.network.conv(mel)).last_hidden_state[0]


class Whisper(nn.Module):
    """Whisper's encoder, or its descendant in Qwen2-Audio, with its closing norm. The text model stays unread."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoConfig, Qwen2AudioEncoder, WhisperFeatureExtractor
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__()
        config = AutoConfig.from_pretrained(checkpoint.folder, attn_implementation="sdpa", trust_remote_code=False)
        self.extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        with torch.device("meta"):
            is_qwen = hasattr(config, "audio_config")
            self.network: Any = Qwen2AudioEncoder(config.audio_config) if is_qwen else WhisperEncoder(config)
        (prefix,) = (name.removesuffix("conv1.weight") for name in checkpoint.contents if name.endswith("conv1.weight"))
        state = {name: checkpoint.read(prefix + name).float().clone() for name in self.network.state_dict()}
        self.network.load_state_dict(state, assign=True)
        self.layers = self.network.layers

    def forward(self, waveform: Tensor) -> Tensor:
        mel = _speech_input(self.extractor, waveform)["input_features"]  # Padded to 30 s.
        share, positions = len(waveform) / (WINDOW_FRAMES * FRAME_SAMPLES), mel.shape[-1] // 2
        mask = mel.new_zeros(1, 1, positions, positions)  # Qwen2-Audio hides the padding; Whisper ignores this.
        mask[..., round(share * positions) :] = -torch.inf
        states = self.network(mel, attention_mask=mask).last_hidden_state[0]
        return states[: round(share * len(states))]


class Wav2Vec2(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2Model

        super().__init__()
        self.extractor = Wav2Vec2FeatureExtractor.from_pretrained(checkpoint.folder)
        loaded: Any = Wav2Vec2Model.from_pretrained(checkpoint.folder, output_loading_info=True)
        self.network, report = loaded
        if missing := set(report["missing_keys"]) - {"masked_spec_embed"}:  # They would be filled in at random.
            raise ValueError(f"it lacks the tensor {min(missing)}")
        self.layers = self.network.float().encoder.layers

    def forward(self, waveform: Tensor) -> Tensor:
        return self.network(**_speech_input(self.extractor, waveform)).last_hidden_state[0]


ENCODERS: dict[Any, Callable[[Checkpoint], Any]] = {
    "muq": MuQ,
    "qwen2_audio": Whisper,
    "whisper": Whisper,
    "wav2vec2": Wav2Vec2,
}


def _speech_input(extractor: Any, waveform: Tensor) -> Any:
    from yue2_base.audio import resample_mono

    samples = np.concatenate(list(resample_mono([waveform.numpy(force=True)], RATE, SPEECH_RATE)))
    return extractor(samples, sampling_rate=SPEECH_RATE, return_tensors="pt").to(waveform.device)
