"""Prepared songs that a tiny generator can learn by heart: each code stands for one latent."""

from fractions import Fraction
from types import SimpleNamespace

import torch

from yue2_base.training.shards import prepare
from yue2_score import Chord, Key, Meter, Note, Score

CODEBOOK = 16
LATENTS = torch.randn(CODEBOOK, 64, generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 16, "intermediate_size": 96, "max_latent_frames": 64, "rope_theta": 1000, "wordless": False}


def song(number, frames=None):
    random = torch.Generator().manual_seed(number)
    pitches = (60 + torch.randint(12, (4,), generator=random)).tolist()
    notes = [Note(Fraction(beat), Fraction(1), pitch) for beat, pitch in enumerate(pitches)]
    score = Score(100, [Meter(4, 4)], [Key(Fraction(0), "C")], notes, chords=[Chord(Fraction(0), Fraction(4), "Am")])
    codes = torch.randint(CODEBOOK, (frames or 8 + number % 5,), generator=random)
    style = ("jazz", "rock", "folk", "soul", "metal")[number % 5]
    return SimpleNamespace(name=str(number), stamp="", style=style, lyrics="la la", score=score, codes=codes)


def prepared(folder, numbers, vae="", has_codes=True, frames=None):
    def fields(song):
        texts = {"style": song.style, "lyrics": song.lyrics, "score": song.score.to_abc()}
        texts["melody"] = song.score.melody_only().to_abc()
        tensors = {name: torch.tensor(list(text.encode()), dtype=torch.uint8) for name, text in texts.items()}
        return tensors | {"latents": LATENTS[song.codes], "codes": song.codes if has_codes else None, "vae": str(vae)}

    settings = {"codebook_size": CODEBOOK if has_codes else None, "latent_dim": 64, "vae": {"files": {}}}
    prepare([song(number, frames) for number in numbers], folder, settings, fields, progress=False)
    return folder
