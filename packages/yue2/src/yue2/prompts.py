"""The model's input token sequences. A complete song is

EOD, instruction + style + lyrics, ABC_START, score, ABC_END, MUSIC_START, codes, MUSIC_END
"""

from dataclasses import replace

from yue2.lyrics import remove_words
from yue2.protocol import INSTRUCTIONS, SongRequest
from yue2.tokenizer import Tokenizer


def build_planning_prompt(request: SongRequest, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that precede the score."""
    if tokenizer.ignores_lyric_text:
        request = replace(request, lyrics=remove_words(request.lyrics))
    return [*_encode_prompt(request.text(), tokenizer), tokenizer.vocabulary.abc_start]


def build_prefix(request: SongRequest, tokenizer: Tokenizer, abc_ids: list[int]) -> list[int]:
    """Return the ids that precede the codes. With cot="off", `abc_ids` is empty."""
    vocabulary = tokenizer.vocabulary
    return [*build_planning_prompt(request, tokenizer), *abc_ids, vocabulary.abc_end, vocabulary.music_start]


def build_negative_prefix(request: SongRequest, tokenizer: Tokenizer, abc_ids: list[int]) -> list[int]:
    """Return the unconditional prefix for classifier-free guidance, which omits the style and the lyrics.

    With cot="off" it also omits ABC_START and ABC_END.
    """
    vocabulary = tokenizer.vocabulary
    score_ids = [] if request.cot == "off" else [vocabulary.abc_start, *abc_ids, vocabulary.abc_end]
    return [*_encode_prompt(INSTRUCTIONS[request.cot], tokenizer), *score_ids, vocabulary.music_start]


def _encode_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.vocabulary.eod, *tokenizer.encode(text)]
