"""The paper's model, as the search drives it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from singable.adapter import Adapter, load_base
from singable.bart import KeysValues
from singable.lexicon import Lexicon
from singable.network import LyricsNetwork
from singable.prompts import Prompter, Step
from singable.search import Brief, Draft, LogProbabilities
from yue2_base.layers import frozen_linear


@contextmanager
def _one_thread() -> Iterator[None]:
    """The products are so small that threads wait for each other: for a minute a verse, if a core is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Adapted:
    @_one_thread()
    @torch.inference_mode()
    def __init__(self, adapter: Adapter, device: torch.device, progress: bool = True, **hub: Any) -> None:
        bart, encode = load_base(adapter.base_model, progress, **hub)
        self.prompter, self.network, self.device = Prompter(adapter.words, encode), LyricsNetwork(bart), device
        adapter.merge_into(self.network)
        self.network.to(device)
        for name, layer in list(bart.decoder.named_modules()):
            if isinstance(layer, nn.Linear):
                bart.decoder.set_submodule(name, frozen_linear(layer.weight, layer.bias))
        self.tokens = torch.tensor(self.prompter.outputs(), device=device)
        self.output_layer = frozen_linear(*self.network.output_layer(self.tokens))

    def at_work(self) -> AbstractContextManager[None]:
        return _one_thread()

    def lexicon(self, about: str = "") -> Lexicon:
        return self.prompter.lexicon

    def begin(self, brief: Brief) -> _Paragraph:
        return _Paragraph(self, brief)


class _Paragraph:
    @torch.inference_mode()
    def __init__(self, model: Adapted, brief: Brief) -> None:
        sources, self.places = model.prompter.sources(list(map(len, brief.melody)), brief.hints, brief.melody)
        self.model, self.encoded = model, model.network.encode(torch.tensor([sources], device=model.device))
        self.line, self.settled, self.past = 0, list[KeysValues](), list[KeysValues]()

    def start(self, lines: Sequence[str]) -> LogProbabilities:
        steps = self.model.prompter.steps(lines, self.places)
        chances = self._next([steps[self.settled[0][0].shape[2] if self.settled else 0 :]], self.settled)
        self.line, self.settled = len(lines), self.past
        return chances

    def advance(self, drafts: Sequence[Draft]) -> LogProbabilities:
        rows = torch.tensor([draft.row for draft in drafts], device=self.model.device)
        steps = [[self.places[self.line].step(draft.token, draft.sung)] for draft in drafts]
        past = [(keys.index_select(0, rows), values.index_select(0, rows)) for keys, values in self.past]
        return self._next(steps, past)

    @torch.inference_mode()
    def _next(self, steps: list[list[Step]], past: list[KeysValues]) -> LogProbabilities:
        model = self.model
        hidden, self.past = model.network.decode(torch.tensor(steps, device=model.device), self.encoded, past)
        known: Tensor = model.output_layer(hidden[:, -1]).log_softmax(-1)
        chances = known.new_full((len(steps), model.network.bart.config.vocab_size), -torch.inf)
        return chances.index_copy_(1, model.tokens, known).cpu().numpy()
