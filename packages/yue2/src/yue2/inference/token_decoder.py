"""The token expert as a decoder of the shared engine. Its two phases are the two states of a grammar."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from yue2.config import YuE2Config
from yue2.model import YuE2Model
from yue2.protocol import Sampling, SongRequest
from yue2_base.inference.decoder import FORBIDDEN, CacheLayout, Grammar, OutputHead
from yue2_base.inference.sequence import SamplingParams
from yue2_base.operators import AttentionContext


class Phase(IntEnum):
    SCORE = 0
    CODES = 1


HEAD_NAMES = {Phase.SCORE: "score_head", Phase.CODES: "code_head"}


class TokenDecoder:
    """`load_modules` is given the names of the model's modules that are about to run."""

    def __init__(self, model: YuE2Model, load_modules: Callable[[list[str]], None] = lambda _: None) -> None:
        self.model, self.load_modules = model, load_modules
        vocabulary, vocabulary_size = model.config.vocabulary, model.config.vocab_size
        transitions = np.full((len(Phase), vocabulary_size), FORBIDDEN, np.int8)
        for phase, allowed_ids in {Phase.SCORE: vocabulary.text, Phase.CODES: vocabulary.codes}.items():
            transitions[phase, allowed_ids.start : allowed_ids.stop] = phase
            transitions[phase, get_end_id(model.config, phase)] = phase
        self.grammar = Grammar(transitions)
        self._token_ids = torch.arange(vocabulary_size)

    def load_weights(self, grammar_states: frozenset[int]) -> None:
        self.load_modules(["token_expert", *_list_head_names(grammar_states)])

    def compute_hidden_states(self, token_ids: Tensor, positions: Tensor, context: AttentionContext) -> Tensor:
        """The final norm is left to the head, whose kernel includes it."""
        return self.model.token_expert(self.model.token_embedding(token_ids), positions, context)

    def get_output_head(self, grammar_states: frozenset[int]) -> OutputHead:
        first_code_column = self.model.config.vocabulary.music_end
        start = 0 if Phase.SCORE in grammar_states else first_code_column
        stop = None if Phase.CODES in grammar_states else first_code_column
        layers = [self.model.get_submodule(name) for name in _list_head_names(grammar_states)]
        return OutputHead(self._token_ids[start:stop], layers, self.model.norm)


def get_end_id(config: YuE2Config, phase: Phase) -> int:
    return config.vocabulary.abc_end if phase == Phase.SCORE else config.vocabulary.music_end


def get_cache_layout(config: YuE2Config, dtype: torch.dtype, device: torch.device) -> CacheLayout:
    sizes = config.num_hidden_layers, config.num_key_value_heads, config.head_dim, config.max_position_embeddings
    return CacheLayout(*sizes, dtype, device)


def build_sampling_params(config: YuE2Config, phase: Phase, sampling: Sampling, request: SongRequest) -> SamplingParams:
    """In mode `off`, the released sampler stays in the model's dtype, and its top-p keeps three tokens."""
    is_cot_off = request.cot == "off"
    return SamplingParams(
        end_id=get_end_id(config, phase),
        min_tokens=sampling.min_tokens,
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_candidates=3 if is_cot_off else 1,
        repetition_penalty=sampling.repetition_penalty,
        penalty_window=sampling.penalty_window,
        guidance_scale=request.guidance if phase == Phase.CODES else 1.0,
        seed=request.seed,
        upcast_logits=not is_cot_off,
    )


def _list_head_names(grammar_states: frozenset[int]) -> list[str]:
    return [name for phase, name in HEAD_NAMES.items() if phase in grammar_states]
