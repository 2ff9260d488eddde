"""How good a song sounds, whatever was asked for."""

from __future__ import annotations

from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from yue2_base import InputError
from yue2_eval.judges.judge import Judge, local_path

if TYPE_CHECKING:
    from yue2_base.audio import Audio
    from yue2_eval.heard import Transcriber
    from yue2_eval.songs import Song

MUQ = "OpenMuQ/MuQ-large-msd-iter"
MUQ_LAYERS = 6
MIN_SECONDS = 1


class _HeadOnMuQ(Judge):
    """The whole song goes through MuQ's first layers, and then through a head that the user has from its makers."""

    rate, modules, default_model = 24_000, ("muq",), None
    dimensions: ClassVar[tuple[str, ...]]
    scale: ClassVar[tuple[int, int]]
    source: ClassVar[str]

    @classmethod
    def check(cls, model: str | None) -> None:
        if not model or not local_path(model).is_file():
            cause = f"{model} is not a file" if model else "no model was given"
            raise InputError(f"the judge {cls.name} needs the weights file {cls.source}, but {cause}")

    def __init__(self, model: str, device: str, transcriber: Transcriber) -> None:
        from yue2_base.devices import choose_device
        from yue2_eval.judges.conformer import adapt
        from yue2_eval.judges.head import Head
        from yue2_eval.pretrained import loading

        self.device = choose_device(device)
        self.head = Head.from_file(local_path(model), len(self.dimensions), self.scale).to(self.device)
        with loading(MUQ):
            from muq import MuQ

            self.muq = adapt(MuQ.from_pretrained(MUQ), MUQ_LAYERS).to(self.device).eval()

    def __call__(self, audio: Audio, song: Song) -> dict[str, Any]:
        import torch

        from yue2_base.devices import exact_inference

        if len(audio) < MIN_SECONDS * self.rate:
            raise InputError(f"it is shorter than {MIN_SECONDS} s")
        with exact_inference(self.device):
            features = self.muq(torch.tensor(audio, device=self.device)[None]).last_hidden_state
            scores = self.head(features)[0].tolist()
        named = dict(zip(self.dimensions, scores, strict=True)) | {"avg": fmean(scores)}
        return {f"{self.name}_{dimension}": score for dimension, score in named.items()}


class SongBench(_HeadOnMuQ):
    name = extra = "songbench"
    dimensions = ("melody", "arrangement", "musicality", "vocal", "instrumental", "mixing", "structure")
    scale = (1, 10)
    source = "ckpt/songbench.safetensors of the repository Tencent/SongBench"


class SongEval(_HeadOnMuQ):
    name = extra = "songeval"
    dimensions = ("coherence", "musicality", "memorability", "clarity", "naturalness")
    scale = (1, 5)
    source = "ckpt/model.safetensors of the repository ASLP-lab/SongEval"


class AudioBox(Judge):
    """Production quality (PQ), and content enjoyment, content usefulness and production complexity, from 1 to 10."""

    name, extra, rate = "audiobox", "audiobox", 16_000
    modules, default_model = ("audiobox_aesthetics",), "facebook/audiobox-aesthetics"
    keys: ClassVar = {"PQ": "pq", "CE": "audiobox_ce", "CU": "audiobox_cu", "PC": "audiobox_pc"}

    def __init__(self, model: str, device: str, transcriber: Transcriber) -> None:
        from yue2_base.devices import choose_device
        from yue2_eval.pretrained import fetch, loading

        self.device, folder = choose_device(device), fetch(model)
        with loading(model):
            # Not the makers' predictor, which chooses the model and the device itself and reads a song in one batch.
            from audiobox_aesthetics.model.aes import AesMultiOutput

            self.network = AesMultiOutput.from_pretrained(folder, strict=True).to(self.device).eval()

    def __call__(self, audio: Audio, song: Song) -> dict[str, Any]:
        """The mean over 10-s windows, weighted by their lengths. The last is padded and masked."""
        import torch

        from yue2_base.devices import exact_inference

        scores, size = dict.fromkeys(self.keys.values(), 0.0), 10 * self.rate
        with exact_inference(self.device):
            for window in torch.tensor(audio, device=self.device).split(size):
                padded = torch.nn.functional.pad(window, (0, size - len(window)))
                mask = torch.arange(size, device=self.device) < len(window)
                for axis, value in self.network({"wav": padded[None, None], "mask": mask[None, None]}).items():
                    scale = self.network.target_transform[axis]
                    scores[self.keys[axis]] += (value.item() * scale["std"] + scale["mean"]) * len(window) / len(audio)
        return scores
