"""The second stage: the semantic codes that perform a plan, 25 for each second."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral

from yue2 import prompts
from yue2.controls.duration import MAX_DURATION_ERROR
from yue2.controls.score_input import get_score_seconds
from yue2.inference.job import GenerationJob
from yue2.inference.loader import ModelBundle
from yue2.inference.memory import SongSize
from yue2.inference.session import SongSession
from yue2.inference.token_decoder import Phase, build_sampling_params
from yue2.inference.token_generation import generate_tokens, get_content_ids, warn_if_truncated
from yue2.protocol import FRAME_RATE, Sampling
from yue2.results import SemanticResult, SymbolicPlan
from yue2_base import InputError
from yue2_base.inference.scheduler import Task
from yue2_base.inference.sequence import SequenceGroup

logger = logging.getLogger(__name__)


def generate_job_codes(session: SongSession, job: GenerationJob, plan: SymbolicPlan) -> Task[SemanticResult]:
    """As `generate_codes`, but a revision keeps its parent's codes outside the regenerated span."""
    sampling, parent = job.generation.semantic, job.parent
    if not parent or parent.start_frame is None:
        semantic = yield from generate_codes(session, plan, sampling)
        requested_seconds, seconds = job.controls.seconds, len(semantic.tokens) / FRAME_RATE
        if requested_seconds and abs(seconds / requested_seconds - 1) > MAX_DURATION_ERROR:
            logger.warning(
                f"warning: {job.request.id}: the model played for {seconds:.1f} s, not {requested_seconds:g}"
            )
        return semantic
    original, is_span = parent.song.semantic, parent.stop_frame is not None
    semantic = yield from generate_codes(session, plan, sampling, original.tokens[: parent.start_frame], is_span)
    if not is_span:
        return semantic
    return replace(
        semantic, tokens=semantic.tokens + original.tokens[parent.stop_frame :], truncated=original.truncated
    )


def generate_codes(
    session: SongSession,
    plan: SymbolicPlan,
    sampling: Sampling,
    known_codes: Sequence[int] = (),
    is_span: bool = False,
    on_codes: Callable[[list[int], bool], Task[None]] | None = None,
) -> Task[SemanticResult]:
    """Generate the codes of `plan`.

    Args:
        session: The song's session.
        plan: The plan to perform.
        sampling: The sampling settings.
        known_codes: The first codes, which count towards `min_tokens` and `max_tokens`.
        is_span: Whether the codes are meant to stop at `max_tokens`, so that it needs no warning.
        on_codes: Runs whenever there are new codes, with all codes so far and whether they are complete.
    """
    validate_plan(session.models, plan)
    models, request = session.models, plan.request
    sampling = sampling.with_default_penalty(models.model_config.code_repetition_penalty)
    sampling = sampling.clamp_to_context(models.context_length - len(plan.prefix))
    if len(known_codes) >= sampling.max_tokens:
        raise InputError(f"the song already fills the model's context of {models.context_length:,} tokens")
    prefixes = [plan.prefix]
    if request.guidance != 1:
        prefixes.append(prompts.build_negative_prefix(request, models.tokenizer, plan.abc_ids))
    size = SongSize(len(plan.prefix), sampling.max_tokens, len(prefixes))
    models.memory.validate_size(size._replace(frames=sampling.min_tokens), size)

    code_ids = models.model_config.vocabulary.codes
    known_ids = [code_ids[code] for code in known_codes]
    branch_prompts = [prefix + known_ids for prefix in prefixes]
    params = build_sampling_params(models.model_config, Phase.CODES, sampling, request)
    expected_frames = min(get_score_seconds(plan.abc) * FRAME_RATE, sampling.max_tokens)

    def get_codes() -> list[int]:
        return [token_id - code_ids.start for token_id in get_content_ids(group)]

    with ExitStack() as stack:
        sequences = [
            session.sequence,
            *(stack.enter_context(models.runner.cache.open_sequence()) for _ in prefixes[1:]),
        ]
        group = SequenceGroup(sequences, [prompt[-1] for prompt in branch_prompts], params, Phase.CODES, known_ids)
        on_tokens = (lambda: on_codes(get_codes(), group.is_finished)) if on_codes else None
        expected_count = max(0, expected_frames - len(known_codes)) or None
        timing = yield from generate_tokens(session, group, branch_prompts, expected_count, on_tokens)
    if not is_span:
        warn_if_truncated(group, request.id, timing)
    return SemanticResult(plan, get_codes(), timing, not group.has_ended)


def validate_plan(models: ModelBundle, plan: SymbolicPlan) -> None:
    """A plan may have been loaded or constructed by the user."""
    if not isinstance(plan, SymbolicPlan):
        raise TypeError(f"expected the SymbolicPlan that plan() returns, not {type(plan).__name__}")
    tokenizer = models.tokenizer
    has_text_ids = are_ids_below(plan.abc_ids, len(tokenizer.vocabulary.text))
    if not has_text_ids or plan.prefix != prompts.build_prefix(plan.request, tokenizer, plan.abc_ids):
        raise InputError("the plan's prefix does not follow from its request and score ids")
    if plan.abc_ids and plan.request.cot == "off":
        raise InputError("a plan in mode off cannot hold a score")
    if (plan.abc or "") != tokenizer.decode(plan.abc_ids) and tokenizer.encode(plan.abc or "") != plan.abc_ids:
        raise InputError("the plan's score was edited; give the new score to plan() as abc=")
    models.get_remaining_tokens(plan.request, plan.abc_ids)


def are_ids_below(ids: Sequence[int], limit: int) -> bool:
    return all(isinstance(value, Integral) and 0 <= value < limit for value in ids)
