"""Qwen3-Omni's Thinker, as something that answers a question with a digit."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, Qwen3OmniMoeThinkerForConditionalGeneration, WhisperFeatureExtractor

from yue2_base import InputError
from yue2_base.audio import Audio
from yue2_base.devices import choose_device, exact_inference
from yue2_base.files import read_json
from yue2_eval.pretrained import fetch, load_network, loading

# The model's own processor is not used: it loads only with torchvision, for the sake of video.
TURN = "<|im_start|>user\n{audio}{question}<|im_end|>\n<|im_start|>assistant\n"
AUDIO_START, AUDIO, AUDIO_END = "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"
CHUNK_FRAMES, FRAMES_PER_TOKEN = 100, 8  # The encoder shortens each second of mel frames by itself.
DIGITS = "012345"


class Thinker:
    def __init__(self, model: str, device: str) -> None:
        self.device, folder = choose_device(device), fetch(model)
        if not str(kind := read_json(folder / "config.json").get("model_type")).startswith("qwen3_omni_moe"):
            raise InputError(f"{model} is a {kind} model, not Qwen3-Omni")
        with loading(model):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.extract = WhisperFeatureExtractor.from_pretrained(folder)
            self.network = load_network(
                Qwen3OmniMoeThinkerForConditionalGeneration, folder, self.device, torch.bfloat16
            )
        self.digits = self.tokenizer.convert_tokens_to_ids(list(DIGITS))

    def ratings(self, questions: Sequence[str], audio: Audio | None = None) -> list[int]:
        """For each question alone, the likeliest digit to begin the reply. So there is no reply to be parsed."""
        marks, features = ("", {}) if audio is None else self._listen(audio)
        ratings = []
        for question in questions:
            turn = TURN.format(
                audio=marks, question=question.replace("<|", "< |")
            )  # A request holds no control tokens.
            inputs = self.tokenizer(turn, return_tensors="pt", return_token_type_ids=False).to(self.device)
            with exact_inference(self.device):
                ratings.append(
                    int(self.network(**inputs, **features, use_cache=False).logits[0, -1, self.digits].argmax())
                )
        return ratings

    def _listen(self, audio: Audio) -> tuple[str, dict[str, torch.Tensor]]:
        """The whole song's mel frames, and the tokens that hold their place in the text."""
        rate = self.extract.sampling_rate
        audio = np.pad(audio, (0, max(0, rate - len(audio))))
        mel = self.extract(
            audio, sampling_rate=rate, padding="longest", truncation=False, return_tensors="pt"
        ).input_features
        chunks, rest = divmod(mel.shape[2], CHUNK_FRAMES)
        tokens = chunks * ceil(CHUNK_FRAMES / FRAMES_PER_TOKEN) + ceil(rest / FRAMES_PER_TOKEN)
        return AUDIO_START + AUDIO * tokens + AUDIO_END, {
            "input_features": mel.to(self.device, self.network.dtype),
            "feature_attention_mask": torch.ones(1, mel.shape[2], dtype=torch.long, device=self.device),
        }
