"""The words in a recording, by a speech model that transformers runs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from yue2_base import InputError
from yue2_base.audio import Audio, read_mono, resample_mono
from yue2_base.devices import choose_device, exact_inference
from yue2_eval.judges.lyrics import Lyrics
from yue2_eval.pretrained import fetch, load_network, loading

RATE = 16_000
PIECE_SECONDS, QWEN_PIECE_SECONDS = 30, 1200  # What a model hears at once.
QWEN_MAX_TOKENS = 4096
MIN_SAMPLES = RATE // 2  # Convolutions fail on less than their width.
GREEDY = {"do_sample": False, "num_beams": 1}
# Greedy decoding gets stuck on "oh, oh, oh". Qwen3-ASR's processor also reduces twenty repeats to one.
LOOP = re.compile(r"(.{1,80}?)\1{19,}")


class Recogniser:
    """Greedy transcription by Qwen3-ASR, by an encoder–decoder such as Whisper, or by a CTC model such as wav2vec2.

    `model` is a Hub repo or a folder. `language`, a code such as "en", binds Qwen3-ASR and Whisper, which otherwise
    detect it.
    """

    def __init__(
        self,
        model: str = Lyrics.default_model,
        device: str = "auto",
        language: str | None = None,
        local_files_only: bool = False,
    ) -> None:
        import transformers

        self.name, self.device, self.language = model, choose_device(device), language
        folder = fetch(model, local_files_only)
        with loading(model):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.is_qwen = config.model_type == "qwen3_asr"
            self.is_ctc = any(name.endswith("ForCTC") for name in config.architectures or ())
            if not (self.is_qwen or self.is_ctc or type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING):
                raise InputError(f"{model} is a {config.model_type} model, not a speech recogniser")
            if not (self.is_qwen or self.is_ctc or config.is_encoder_decoder):
                raise InputError(f"{model} needs a prompt of its own; use Qwen3-ASR, an encoder–decoder or a CTC model")
            kind = transformers.AutoModelForCTC if self.is_ctc else transformers.AutoModelForSpeechSeq2Seq
            # The paper runs Qwen3-ASR in bfloat16.
            is_half = self.is_qwen and self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
            self.network = load_network(kind, folder, self.device, torch.bfloat16 if is_half else torch.float32)
            self.processor: Any = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.rate: int = self.processor.feature_extractor.sampling_rate

    def __call__(self, audio: Audio | Path | str, rate: int = RATE) -> str:
        """The words in a file, or in (samples,) at `rate`, of any length."""
        if isinstance(audio, Path | str):
            audio = np.concatenate(list(read_mono(Path(audio), self.rate)))
        elif audio.ndim != 1 or not audio.size:
            raise InputError(f"the audio must be mono (samples,), not of shape {tuple(audio.shape)}")
        elif rate != self.rate:
            audio = np.concatenate(list(resample_mono([np.ascontiguousarray(audio, np.float32)], rate, self.rate)))
        seconds = QWEN_PIECE_SECONDS if self.is_qwen else PIECE_SECONDS
        with exact_inference(self.device):
            texts = [self._hear(piece) for piece in cut_at_pauses(audio, seconds * self.rate, self.rate // 5)]
        return " ".join(" ".join(texts).split())

    def _hear(self, piece: Audio) -> str:
        piece = np.pad(piece, (0, max(0, MIN_SAMPLES - len(piece))))
        if self.is_qwen:
            inputs = self.processor.apply_transcription_request(piece, self.language).to(
                self.device, self.network.dtype
            )
            tokens = self.network.generate(**inputs, **GREEDY, max_new_tokens=QWEN_MAX_TOKENS)
            reply = tokens[0, inputs["input_ids"].shape[1] :]
            return self.processor.decode(reply, return_format="transcription_only")
        extract, tokenizer = self.processor.feature_extractor, self.processor.tokenizer
        if self.is_ctc:
            inputs = extract(piece, sampling_rate=self.rate, return_tensors="pt").to(self.device)
            return tokenizer.decode(self.network(**inputs).logits[0].argmax(-1))
        inputs = extract(piece, sampling_rate=self.rate, return_tensors="pt", return_attention_mask=True)
        is_whisper = getattr(self.network.generation_config, "is_multilingual", False)
        task = {"task": "transcribe", "language": self.language} if is_whisper else {}
        tokens = self.network.generate(**inputs.to(self.device), **GREEDY, **task)
        return LOOP.sub(
            r"\1", tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )


def cut_at_pauses(audio: Audio, limit: int, pause: int) -> Iterator[Audio]:
    """Pieces of at most `limit` samples, each ending amid the quietest `pause` samples of its last third."""
    while len(audio) > limit:
        start = limit * 2 // 3
        energy = np.cumsum(np.square(audio[start - 1 : limit], dtype=np.float64))
        cut = start + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield audio[:cut]
        audio = audio[cut:]
    yield audio
