"""Length-aware training on verse (§3.2.2 of the paper), and then training on songs with equation 1."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from singable.adapter import DOWN, UP, Adapter, find, load_base
from singable.lexicon import is_mark, pieces_of
from singable.melody import MAX_PHRASE
from singable.network import ADAPTED, HEADS, LyricsNetwork
from singable.prompts import Prompter
from singable.training.examples import IGNORED, Batch, Paragraph, Paragraphs
from singable.training.prepare import works_of
from singable.training.vocabulary import common_words
from singable.training.works import Line
from singable.words import syllables_in
from yue2_base import InputError
from yue2_base.training import adapters as lora
from yue2_base.training.adapters import Adapters
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, State, Task, part


class LengthsTask(Task):
    """Masked verse and the lengths of its lines in, the verse out.

    Args:
        songs: What is trained on.
        adapters: On all of BART's linear layers.
        start: An adapter to go on from. It names its base model.
        base_model: The BART of a new adapter.
        min_count: How often the data must have a word for the adapter to write it.
        paragraphs: In one example. They are of like length.
        heads_weight: Of the three heads' losses, where there are notes.
        optimisation: The optimiser and its schedule.
    """

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        adapters: Adapters,
        start: str | None = None,
        base_model: str = "facebook/bart-base",
        min_count: int = 5,
        paragraphs: int = 16,
        heads_weight: float = 1.0,
    ) -> None:
        super().__init__(optimisation)
        if paragraphs < 1:
            raise InputError("model.paragraphs must be at least 1")
        self.adapters, self.paragraphs, self.heads_weight = adapters, paragraphs, heads_weight
        earlier = Adapter.read(find(start)) if start else None
        self.base_model = earlier.base_model if earlier else base_model
        bart, encode = load_base(self.base_model)
        if Path(self.base_model).is_dir():
            self.base_model = str(Path(self.base_model).absolute())
        words = common_words([passage for work in works_of(songs) for passage in work.passages], min_count)
        self.prompter = Prompter([*(earlier.words if earlier else ()), *words], encode)
        self.network = LyricsNetwork(bart)
        adapters.add(self.network.bart, ADAPTED)
        if earlier:
            self._go_on_from(earlier)
        self.tokens: Tensor
        self.register_buffer("tokens", torch.tensor(self.prompter.outputs()), False)

    def passages(self, songs: Shards) -> list[Paragraph]:
        """Stanzas, or their quatrains, that the adapter could have written itself."""
        known = set(self.prompter.lexicon.words)

        def is_writable(lines: Paragraph) -> bool:
            is_known = all(x in known or is_mark(x) for line in lines for x in pieces_of(line.text))
            return is_known and all(0 < syllables_in(line.text) <= MAX_PHRASE for line in lines)

        chosen: list[Paragraph] = []
        for stanza in (passage for work in works_of(songs) for passage in work.passages):
            quatrains = [stanza[start : start + 4] for start in range(0, len(stanza), 4)]
            runs = (
                [Line(x.text) for part in run for x in part] for fits, run in groupby(quatrains, is_writable) if fits
            )
            chosen += [run for run in runs if len(run) >= min(4, len(stanza))]
        if not chosen:
            raise InputError(f"no stanza in {songs.place} has only common English words; lower model.min_count")
        return chosen

    def examples(self, songs: Shards) -> Paragraphs:
        return Paragraphs(self.passages(songs), self.prompter, self.paragraphs)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        encoded = self.network.encode(batch.sources, batch.present)
        hidden, _ = self.network.decode(batch.steps, encoded)
        counted = torch.isin(batch.targets, self.tokens)  # Neither padding, nor a word that it will never write.
        logits = F.linear(hidden[counted], *self.network.output_layer(self.tokens))
        classes = torch.searchsorted(self.tokens, batch.targets[counted])
        text = self.mean(F.cross_entropy(logits, classes, reduction="sum"), counted.sum())
        notes = batch.attributes[..., 0] != IGNORED
        predicted = self.network.attributes(encoded.states[notes])
        losses = F.cross_entropy(predicted.mT, batch.attributes[notes], reduction="none")
        heads = {name: self.mean(total, notes.sum()) for name, total in zip(HEADS, losses.sum(0), strict=True)}
        return {"loss": text + self.heads_weight * sum(heads.values()), "cross_entropy": text, **heads}

    def blocks(self) -> Iterable[nn.Module]:
        return (*self.network.bart.encoder.layers, *self.network.bart.decoder.layers)

    def export(self, state: State, folder: Path, final: bool) -> None:
        state = part(state, "network")
        tensors = {name: tensor for name, tensor in state.items() if name.startswith("added.")}
        for layer, (down, up) in self.adapters.factors(state).items():
            tensors |= {layer + DOWN: down, layer + UP: up * self.adapters.alpha / self.adapters.rank}
        Adapter(self.base_model, self.prompter.lexicon.words, tensors).save(folder)

    def _go_on_from(self, earlier: Adapter) -> None:
        state = dict(earlier.tensors)
        for layer, (down, up) in earlier.factors().items():
            if len(down) != self.adapters.rank:
                raise InputError(f"the adapter of --start has rank {len(down)}; set model.adapters.rank to that")
            state |= {layer + lora.DOWN: down, layer + lora.UP: up * self.adapters.rank / self.adapters.alpha}
        self.network.load_state_dict(state, strict=False)


class MelodiesTask(LengthsTask):
    """Notes too go in, and the heads learn each note's stress, importance and vowel length."""

    def passages(self, songs: Shards) -> list[Paragraph]:
        passages: list[Paragraph] = [x for work in works_of(songs) if work.tune for x in work.passages]
        if not passages:
            raise InputError(f"{songs.place} holds no scores with words under their notes")
        return passages
