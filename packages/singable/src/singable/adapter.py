"""An adapter: a folder with low-rank updates of a BART, the tensors that we add to it, and the words that it knows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor

from singable.bart import Bart
from singable.defaults import SHIPPED
from singable.lexicon import Encode
from singable.network import LyricsNetwork
from yue2_base import InputError
from yue2_base.checkpoints import CONFIG, WEIGHTS, Checkpoint, write_tensors
from yue2_base.files import read_json, read_text, write_json, write_text

MODEL_TYPE, WORDS, TOKENIZER = "singable", "words.txt", "tokenizer.json"
SHIPPED_FOLDER = Path(__file__).with_name(SHIPPED)
TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "chat_template.*", "vocab.json", "merges.txt")
DOWN, UP = ".down", ".up"


@dataclass(frozen=True)
class Adapter:
    base_model: str
    words: list[str]  # The commonest first.
    tensors: dict[str, Tensor]  # "added.…", and for each adapted layer its factors: W acts as W + up · down.

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        config = read_json(checkpoint.file(CONFIG))
        if not is_adapter(checkpoint) or not isinstance(config.get("base_model"), str):
            raise InputError(f"{checkpoint.folder} is not an adapter that `singable train` wrote")
        tensors = {name: checkpoint.read(name).float().clone() for name in checkpoint.contents}
        return cls(config["base_model"], read_text(checkpoint.file(WORDS)).split(), tensors)

    def save(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, {name: x.to("cpu", torch.float16) for name, x in self.tensors.items()}, {})
        write_text(folder / WORDS, "\n".join(self.words) + "\n")
        write_json(folder / CONFIG, {"model_type": MODEL_TYPE, "base_model": self.base_model})

    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        layers = [name.removesuffix(DOWN) for name in self.tensors if name.endswith(DOWN)]
        return {layer: (self.tensors[layer + DOWN], self.tensors[layer + UP]) for layer in layers}

    def merge_into(self, network: LyricsNetwork) -> None:
        try:
            network.added.load_state_dict({name: self.tensors[f"added.{name}"] for name in network.added.state_dict()})
            for layer, (down, up) in self.factors().items():
                weight = network.get_parameter(f"{layer}.weight")
                weight.data = torch.addmm(weight.float(), up, down).to(weight.dtype)
        except AttributeError, KeyError, RuntimeError:
            raise InputError(f"the adapter does not fit {self.base_model}; was it trained on another model?") from None


def find(name: str | Path, progress: bool = True, **hub: Any) -> Checkpoint:
    """An adapter, or an instruction-tuned model."""
    if name == SHIPPED:
        return Checkpoint(SHIPPED_FOLDER)
    return Checkpoint.find(name, [WORDS, *TOKENIZER_FILES], progress, **hub)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return read_json(checkpoint.file(CONFIG)).get("model_type") == MODEL_TYPE


def load_base(name: str, progress: bool = True, **hub: Any) -> tuple[Bart, Encode]:
    """A BART and its tokenizer."""
    checkpoint = Checkpoint.find(name, [TOKENIZER], progress, **hub)
    return Bart.read(checkpoint), partial(_encode, Tokenizer.from_file(str(checkpoint.file(TOKENIZER))))


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Not a closure, so that it can go to a data loader's workers."""
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
