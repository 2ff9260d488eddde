"""Any instruction-tuned model, as the search drives it. It knows the topic, but not the notes."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers

from singable.adapter import SHIPPED_FOLDER, WORDS
from singable.lexicon import UNWANTED, Lexicon
from singable.search import Brief, Draft, LogProbabilities, Taste
from singable.words import plain
from yue2_base import InputError, commands
from yue2_base.devices import fast_dtype
from yue2_base.files import read_text

TASTE = Taste(whim=0.4, pace=2.0, strain=1.0, weight=0.9, brevity=0.4)  # It cannot see the notes, so the search must.
REQUEST = (
    "Write the {label} of a song about {about}. Give me only its {lines} short lines, of about {words} words each."
)
ANY_TOPIC = "whatever is on your mind"  # With none, a small model copies the example.
# Small models follow an example better than a rule.
EXAMPLE = (
    REQUEST.format(label="verse", about="moving to a new town", lines=4, words=6),
    "I packed my life in cardboard boxes,\nAnd left the key beneath the stone.\n"
    "Nobody here can say my name yet,\nBut I will make this place my own.\n",
)


class Instructed:
    def __init__(self, folder: Path, device: torch.device) -> None:
        dtype = fast_dtype(device) if device.type == "cpu" else "auto"
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **options)
            if not self.tokenizer.chat_template:
                raise ValueError("it has no chat template")
            with _without_bars():
                network: Any = transformers.AutoModelForCausalLM.from_pretrained(
                    folder, dtype=dtype, use_safetensors=True, **options
                )
        except (OSError, RuntimeError, ValueError) as error:
            cause = commands.describe(error)
            raise InputError(f"{folder} is neither an adapter nor an instruction-tuned model: {cause:.200}") from None
        self.network = network.to(device).eval()
        # transformers is renaming it.
        self.cache_name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
        self._lexicons = lru_cache(maxsize=1)(self._lexicon)

    def at_work(self) -> AbstractContextManager[None]:
        return nullcontext()

    def lexicon(self, about: str = "") -> Lexicon:
        return self._lexicons(about)

    def begin(self, brief: Brief) -> _Paragraph:
        words = max(1, round(0.8 * sum(map(len, brief.melody)) / len(brief.melody)))
        about = brief.about or ANY_TOPIC
        request = REQUEST.format(label=brief.label, about=about, lines=len(brief.melody), words=words)
        request += f" Stay close to these words: {' / '.join(brief.hints)}" * bool(brief.hints)
        turns = zip(("user", "assistant", "user"), (*EXAMPLE, request), strict=True)
        chat = [{"role": role, "content": content} for role, content in turns]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return _Paragraph(self, self.tokenizer.apply_chat_template(chat, **options))

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]

    def _lexicon(self, about: str) -> Lexicon:
        """The adapter's words, which are those of old verse, with the tokenizer's and the topic's."""
        own = (
            found[1]
            for token in sorted(self.tokenizer.get_vocab())
            if (found := re.fullmatch("[Ġ▁]([a-z]{4,})", token))
        )
        words = [*read_text(SHIPPED_FOLDER / WORDS).split(), *(word for word in own if not UNWANTED.fullmatch(word))]
        return Lexicon([*words, *re.findall(r"[a-z]+(?:'[a-z]+)?", plain(about).lower())], self.encode, "\n")


class _Paragraph:
    def __init__(self, model: Instructed, prompt: str) -> None:
        self.model, self.prompt, self.read = model, prompt, list[int]()
        self.settled: Any = None
        self.cache: Any = None

    @torch.inference_mode()
    def start(self, lines: Sequence[str]) -> LogProbabilities:
        (tokens,) = self.model.encode([self.prompt + "".join(f"{line}\n" for line in lines)])
        if tokens[: len(self.read)] != self.read:  # The new text has changed the last token of the old.
            self.read, self.settled = [], None
        self.cache = self.settled
        chances = self._next([tokens[len(self.read) :]])
        self.read, self.settled = tokens, deepcopy(self.cache)
        return chances

    @torch.inference_mode()
    def advance(self, drafts: Sequence[Draft]) -> LogProbabilities:
        self.cache.reorder_cache(torch.tensor([draft.row for draft in drafts]))
        return self._next([[draft.token] for draft in drafts])

    def _next(self, tokens: list[list[int]]) -> LogProbabilities:
        network, cache = self.model.network, {self.model.cache_name: self.cache}
        result = network(torch.tensor(tokens, device=network.device), use_cache=True, logits_to_keep=1, **cache)
        self.cache = result[self.model.cache_name]
        return result.logits[:, -1].float().log_softmax(-1).cpu().numpy()


@contextmanager
def _without_bars() -> Iterator[None]:
    was_on = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            transformers.logging.enable_progress_bar()
