"""Qwen's byte-level BPE tokenizer, for the prompt and the score."""

import unicodedata
from binascii import a2b_base64
from collections.abc import Iterable, Sequence
from pathlib import Path

import tiktoken

from yue2.config import SPECIAL_TOKENS, Vocabulary
from yue2_base import InputError

FILE_NAME = "qwen.tiktoken"
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokenizer:
    """Converts between text and token ids.

    Args:
        file: The path or the contents of a tiktoken ranks file.
        vocabulary: The model's token id layout, whose text range the file must match.
        ignores_lyric_text: Whether prompts keep only the section tags of the lyrics.
    """

    def __init__(self, file: Path | bytes, vocabulary: Vocabulary, ignores_lyric_text: bool = False) -> None:
        self.vocabulary = vocabulary
        self.ignores_lyric_text = ignores_lyric_text
        ranks = _parse_ranks(file.read_bytes() if isinstance(file, Path) else file)
        if sorted(ranks.values()) != list(vocabulary.text):
            location = file if isinstance(file, Path) else FILE_NAME
            raise InputError(
                f"{location} is corrupt or belongs to another model: expected {len(vocabulary.text):,} tokens"
            )
        special_tokens = {name: token_id for token_id, name in enumerate(SPECIAL_TOKENS, vocabulary.eod)}
        self._encoding = tiktoken.Encoding(
            "yue2", pat_str=WORD_PATTERN, mergeable_ranks=ranks, special_tokens=special_tokens
        )

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`. Special tokens such as `<abc>` are encoded as plain text."""
        return self._encoding.encode_ordinary(unicodedata.normalize("NFC", text))

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, skipping codes and their start and end markers."""
        return self._encoding.decode([token for token in ids if 0 <= token < self.vocabulary.music_start])

    def get_byte_lengths(self, ids: Sequence[int]) -> list[int]:
        """Return the length of each token in UTF-8 bytes."""
        return [len(token) for token in self._encoding.decode_tokens_bytes(ids)]


def _parse_ranks(contents: bytes) -> dict[bytes, int]:
    """Parse lines of `BASE64_TOKEN RANK`. Return an empty mapping if `contents` is malformed."""
    columns = contents.split()
    try:
        return {a2b_base64(token): int(rank) for token, rank in zip(columns[::2], columns[1::2], strict=True)}
    except ValueError:
        return {}
