"""The state of decoding, as plain data."""

from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class Sequence:
    """The tokens whose keys and values are in the KV cache. Create and free it through the cache."""

    token_ids: list[int] = field(default_factory=list)
    block_table: list[int] = field(default_factory=list)  # Its pages, if the cache is paged.
    prompt_length: int = 0  # Of a prefill from position 0, which a sequence with the same prompt can share.

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults are greedy. Decoding finishes after `end_id`, after one of `stop_ids`, or at `max_tokens`."""

    end_id: int
    max_tokens: int
    min_tokens: int = 0  # Before which `end_id` is masked.
    stop_ids: range = range(0)
    temperature: float = 0.0
    top_k: int = 1  # Ties with the k-th score are kept.
    top_p: float = 1.0
    min_candidates: int = 1  # That top-p keeps in any case.
    repetition_penalty: float = 1.0  # Applied once for each occurrence within the window.
    penalty_window: int = 1
    guidance_scale: float = 1.0
    seed: int = 0
    upcast_logits: bool = True  # Otherwise the CPU sampler computes in the model's dtype.


@dataclass(eq=False)
class SequenceGroup:
    """The sequences that receive the same sampled tokens: one, or with guidance a positive and a negative one.

    Each sequence holds its prompt but for the last token, `input_ids`, which the next decode step reads.
    """

    sequences: list[Sequence]
    input_ids: list[int]
    params: SamplingParams
    grammar_state: int = 0
    output_ids: list[int] = field(default_factory=list)  # With the end id, once it has been sampled.
    encoder_sequence: Sequence | None = None  # The read-only keys and values of cross-attention.
    generator: torch.Generator = field(init=False)  # The CPU sampler's, so that a batch cannot change the noise.

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(self.params.seed)

    @property
    def has_ended(self) -> bool:
        """Whether the model chose to stop."""
        last_ids = self.output_ids[-1:]
        return any(token_id == self.params.end_id or token_id in self.params.stop_ids for token_id in last_ids)

    @property
    def is_finished(self) -> bool:
        return self.has_ended or self.remaining_token_count <= 0

    @property
    def remaining_token_count(self) -> int:
        return self.params.max_tokens - len(self.output_ids)

    def append_token(self, token_id: int, grammar_state: int) -> None:
        """Record one decode step, which has cached `input_ids` and sampled `token_id`."""
        for sequence, input_id in zip(self.sequences, self.input_ids, strict=True):
            sequence.token_ids.append(input_id)
        self.input_ids = [token_id] * len(self.sequences)
        self.output_ids.append(token_id)
        self.grammar_state = grammar_state
