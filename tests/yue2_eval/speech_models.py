"""Tiny untrained checkpoints of transformers' own classes, and a way to reach the real Hub."""

import json
import os
import subprocess
import sys

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"]
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 263}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "d_model": 16, "output_dim": 32}
ENCODER |= {"downsample_hidden_size": 4, "n_window": 50, "n_window_infer": 800}
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|audio_start|><|audio_pad|><|audio_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)


def noise(seconds, rate=16_000, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, round(seconds * rate)).astype(np.float32)


def byte_tokenizer():
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(["<asr_text>"])
    names = dict(zip(("audio_bos_token", "audio_token", "audio_eos_token"), SPECIAL[3:], strict=True))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=SPECIAL[0], extra_special_tokens=names)


def qwen_asr(folder):
    torch.manual_seed(0)
    config = hf.Qwen3ASRConfig(audio_config=ENCODER, text_config=TEXT, audio_token_id=4, pad_token_id=0, eos_token_id=2)
    hf.Qwen3ASRForConditionalGeneration(config).save_pretrained(folder)
    hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(), byte_tokenizer(), CHAT).save_pretrained(folder)
    return folder


def wav2vec2(folder):
    (folder / "vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=5, conv_dim=[4] * 7, **sizes)).save_pretrained(folder)
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder


def whisper(folder):
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
    config = hf.WhisperConfig(vocab_size=263, d_model=8, begin_suppress_tokens=None, **sizes, **tokens)
    network = hf.WhisperForConditionalGeneration(config)
    network.generation_config.max_length = 448
    network.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    hf.WhisperFeatureExtractor().save_pretrained(folder)
    return folder


def qwen_omni(folder):
    """In the released layout, where the Thinker is one part of three."""
    torch.manual_seed(0)
    text = TEXT | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}
    thinker = {"audio_config": ENCODER, "vision_config": vision, "text_config": text, "initializer_range": 0.5}
    thinker |= {"audio_start_token_id": 3, "audio_token_id": 4, "vision_start_token_id": 999}
    network = hf.Qwen3OmniMoeForConditionalGeneration(
        hf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    )
    for weight in network.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)  # Enough for the answers to differ.
    network.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    hf.WhisperFeatureExtractor(feature_size=128).save_pretrained(folder)
    return folder


def online(program, *arguments, **environment):
    """Run Python that may download, into the tests' own cache, and return the JSON that it prints."""
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"} | environment
    line = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, encoding="utf-8", env=environment, timeout=900)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
