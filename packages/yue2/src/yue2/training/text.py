"""The text tokenizer of a new model: another model's, or a small one learned from the songs."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import regex
from huggingface_hub import hf_hub_download

from yue2.model import YuE2Model
from yue2.tokenizer import FILE_NAME, WORD_PATTERN
from yue2_base import NANO, InputError, commands

MAX_LEARNED = 4096  # Each merge looks at every word.


def borrowed(name: str) -> bytes:
    """The tokenizer's file, given itself, its folder or its Hub repo."""
    path = YuE2Model.find(name).folder if name == NANO else Path(name).expanduser()
    if path.exists():
        return (path / FILE_NAME if path.is_dir() else path).read_bytes()
    try:
        return Path(hf_hub_download(name, FILE_NAME)).read_bytes()
    except Exception as error:  # The Hub's client raises its own, httpx's and built-in errors.
        raise InputError(f"cannot get {FILE_NAME} from {name}: {commands.describe(error):.200}") from None


def learned(texts: Iterable[str], size: int) -> bytes:
    """The file of a byte-pair encoding with at most `size` tokens. Any text can be written in its first 256."""
    if not 256 <= size <= MAX_LEARNED:
        raise InputError(f"a learned text tokenizer has from 256 to {MAX_LEARNED} tokens, not {size}")
    counts = Counter(word.encode() for text in texts for word in regex.findall(WORD_PATTERN, text))
    words = [([bytes([byte]) for byte in word], count) for word, count in counts.most_common(MAX_LEARNED * 2)]
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < size:
        pairs: Counter[tuple[bytes, bytes]] = Counter()
        for parts, count in words:
            for pair in pairwise(parts):
                pairs[pair] += count
        if not pairs:
            break
        ((best, _),) = pairs.most_common(1)
        tokens[b"".join(best)] = None
        for parts, _ in words:
            for index in range(len(parts) - 1):
                if tuple(parts[index : index + 2]) == best:
                    parts[index : index + 2] = [b"".join(best)]
    return b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens))
