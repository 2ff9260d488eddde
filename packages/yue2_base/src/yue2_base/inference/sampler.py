"""Sampling one sequence group on the CPU, with the result and the random stream of the released sampler."""

from collections import Counter

import torch
from torch import Tensor

from yue2_base import InputError
from yue2_base.devices import dtype_name
from yue2_base.inference.sequence import SequenceGroup


def create_non_finite_error(group: SequenceGroup, dtype: torch.dtype) -> InputError:
    return InputError(
        f"the logits are not finite at token {len(group.output_ids) + 1} (dtype={dtype_name(dtype)}); "
        "use dtype bfloat16 or float32, or verify the checkpoint"
    )


def sample_token(
    group: SequenceGroup, logits: Tensor, token_ids: Tensor, forbidden_columns: Tensor, vocabulary_size: int
) -> int:
    """The next token, from the (sequences, columns) logits of the ascending (columns,) `token_ids`."""
    candidate_ids, probabilities = compute_distribution(group, logits, token_ids, forbidden_columns)
    if group.params.temperature:
        # The noise of `torch.multinomial` over the whole vocabulary, with a logarithm only where it is needed.
        uniform = torch.rand(vocabulary_size, dtype=torch.float64, generator=group.generator)[candidate_ids]
        probabilities = probabilities / -torch.log1p(-uniform).to(probabilities.dtype)
    return int(candidate_ids[probabilities.argmax()])


def compute_distribution(
    group: SequenceGroup, logits: Tensor, token_ids: Tensor, forbidden_columns: Tensor
) -> tuple[Tensor, Tensor]:
    """The ascending ids that pass top-k, and their probabilities after top-p."""
    params = group.params
    scores = _compute_scores(group, logits, token_ids, forbidden_columns)
    if not params.temperature:
        best_scores, columns = scores.max(0, keepdim=True)
    else:
        scores /= params.temperature
        best_scores = scores.topk(min(params.top_k, len(scores))).values
        columns = (scores >= best_scores[-1]).nonzero()[:, 0]
    if not best_scores[0].isfinite():
        raise create_non_finite_error(group, logits.dtype)
    scores = scores[columns]
    if params.top_p < 1:
        sorted_scores, order = scores.sort(descending=True, stable=True)
        probabilities = sorted_scores.softmax(-1)
        is_removed = probabilities.cumsum(-1) - probabilities > params.top_p
        is_removed[: params.min_candidates] = False
        scores[order[is_removed]] = -torch.inf
    return token_ids[columns], scores.softmax(-1)


def _compute_scores(group: SequenceGroup, logits: Tensor, token_ids: Tensor, forbidden_columns: Tensor) -> Tensor:
    """(columns,) logits after guidance, masking and the repetition penalty."""
    params = group.params
    guided = logits[0] if len(logits) == 1 else logits[1] + params.guidance_scale * (logits[0] - logits[1])
    scores = guided.to(torch.float32 if params.upcast_logits else guided.dtype, copy=True)
    scores.index_fill_(0, forbidden_columns, -torch.inf)
    if len(group.output_ids) < params.min_tokens:
        scores.masked_fill_(token_ids == params.end_id, -torch.inf)
    if params.repetition_penalty != 1 and (counts := Counter(group.output_ids[-params.penalty_window :])):
        recent_ids = torch.tensor(list(counts))
        columns = torch.searchsorted(token_ids, recent_ids).clamp_(max=len(token_ids) - 1)
        factors = scores.new_tensor(params.repetition_penalty) ** scores.new_tensor(list(counts.values()))
        is_in_head = token_ids[columns] == recent_ids
        columns, factors = columns[is_in_head], factors[is_in_head]
        scores[columns] = torch.where(scores[columns] < 0, scores[columns] * factors, scores[columns] / factors)
    return scores
