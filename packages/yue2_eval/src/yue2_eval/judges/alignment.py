"""How near a song lies to its style description, in a joint space of music and text (A.2)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from yue2_base import InputError
from yue2_eval.judges.judge import Judge, local_path

if TYPE_CHECKING:
    from yue2_base.audio import Audio
    from yue2_eval.heard import Transcriber
    from yue2_eval.songs import Song

RATE = 24_000
CLIP_SAMPLES = 10 * RATE


class MuLan(Judge):
    """MuQ-MuLan's own similarity. It does not normalise the mean of its clips, so this is not quite a cosine."""

    name, extra, rate = "mulan", "mulan", RATE
    modules, default_model = ("muq",), "OpenMuQ/MuQ-MuLan-large"
    fields = ("style", "style_target")

    def __init__(self, model: str, device: str, transcriber: Transcriber) -> None:
        from yue2_base.devices import choose_device
        from yue2_eval.judges.conformer import adapt
        from yue2_eval.pretrained import loading

        self.device = choose_device(device)
        with loading(model):
            from muq import MuQMuLan
            from transformers import AutoTokenizer, PretrainedConfig

            source = str(local_path(model)) if local_path(model).is_dir() else model
            config, _ = PretrainedConfig.get_config_dict(source)
            audio, text = (config[tower]["name"] for tower in ("audio_model", "text_model"))
            # The makers' loader runs the code in the repo of any other tower, and in that of any tokenizer.
            if "muq" not in audio.lower() or "xlm-roberta" not in text:
                raise InputError(f"{model} is built on {audio} and {text}, not on MuQ and XLM-RoBERTa")
            self.network = MuQMuLan.from_pretrained(source)
            self.network.mulan.text._tokenizer = AutoTokenizer.from_pretrained(text, trust_remote_code=False)
            adapt(self.network.mulan.audio.model)
        self.network.to(self.device).eval()

    def __call__(self, audio: Audio, song: Song) -> dict[str, Any]:
        import torch

        from yue2_base.devices import exact_inference

        text, tower = description(song), self.network.mulan.text
        if (tokens := len(tower.tokenizer(text).input_ids)) > (limit := tower.model.config.max_position_embeddings - 2):
            raise InputError(f"its style has {tokens} tokens, and MuQ-MuLan reads at most {limit}")
        with exact_inference(self.device):
            heard = self.network(wavs=torch.tensor(audio, device=self.device)[None])
            return {"mulan": self.network.calc_similarity(heard, self.network(texts=[text])).item()}


class AllMusicCaps(Judge):
    """The cosine between the text and the mean of the song's whole clips. A song shorter than one is padded."""

    name, extra, rate = "amcaps", "amcaps", RATE
    modules = ("amclap", "omar_rq", "gin", "sentence_transformers")
    default_model = "mtg-upf/allmusiccaps_te_trained_sigreg"
    fields = ("style", "style_target")

    @classmethod
    def install_command(cls) -> str:
        """Both packages declare transformers<5, so the extra can list only their dependencies."""
        return f"{super().install_command()} && pip install --no-deps amclap==0.1.0 omar-rq==0.2.1"

    def __init__(self, model: str, device: str, transcriber: Transcriber) -> None:
        from yue2_base.devices import choose_device
        from yue2_eval.judges.text_encoder import map_text_encoder_keys
        from yue2_eval.pretrained import loading

        self.device, folder = choose_device(device), local_path(model)
        with loading(model), map_text_encoder_keys():
            from amclap import get_model

            source = {"config_file": folder / "config.gin"} if folder.is_dir() else {"model_id": model}
            self.network = get_model(**source, device=str(self.device))

    def __call__(self, audio: Audio, song: Song) -> dict[str, Any]:
        import torch
        from torch.nn import functional as F

        from yue2_base.devices import exact_inference

        text = description(song)
        with exact_inference(self.device):
            samples = F.pad(torch.tensor(audio, device=self.device), (0, max(0, CLIP_SAMPLES - len(audio))))
            clips = samples.unfold(0, CLIP_SAMPLES, CLIP_SAMPLES)
            heard = torch.cat([self.network.forward_audio(clip[None]) for clip in clips]).mean(0, keepdim=True)
            return {"amcaps": F.cosine_similarity(heard, self.network.forward_text([text])).item()}


def description(song: Song) -> str:
    if not (text := song.style_target.strip() or song.style.strip()):
        raise InputError("it has no style")
    return text
