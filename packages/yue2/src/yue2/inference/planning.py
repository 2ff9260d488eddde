"""The first stage (§2.1 of the paper): the score, generated or supplied, with the job's controls applied."""

import logging
from contextlib import suppress
from dataclasses import replace

from yue2 import lyrics, prompts
from yue2.controls.score_controls import find_request_conflicts
from yue2.controls.score_input import load_user_score
from yue2.inference.job import GenerationJob
from yue2.inference.session import SongSession
from yue2.inference.token_decoder import Phase, build_sampling_params
from yue2.inference.token_generation import generate_tokens, get_content_ids, warn_if_truncated
from yue2.protocol import Sampling, SongRequest
from yue2.results import SymbolicPlan
from yue2_base import InputError
from yue2_base.inference.scheduler import Task
from yue2_base.inference.sequence import SequenceGroup
from yue2_score import Score, ScoreError

logger = logging.getLogger(__name__)


def plan_job(session: SongSession, job: GenerationJob) -> Task[SymbolicPlan]:
    request, sampling, controls, config = job.request, job.generation.abc, job.controls, session.models.model_config
    if job.parent and job.parent.operation == "retake":
        return replace(job.parent.song.semantic.plan, request=request)
    if config.wordless and lyrics.has_words(request.lyrics) and not job.suppress_warnings:
        logger.warning(f"warning: {request.id}: this model sings no words; it follows only tags such as [Verse]")

    plan = yield from _plan_without_controls(session, job)
    if controls:
        if score_prefix := controls.build_replanning_prefix(_parse_score(plan)):
            plan = yield from plan_request(session, request, sampling, score_prefix)
        controlled_request = controls.apply_to_request(request, _parse_score(plan), config.tempos)
        controlled_plan = yield from plan_request(session, controlled_request, sampling)
        plan = replace(controlled_plan, timing=plan.timing, truncated=plan.truncated)

    with suppress(ScoreError):  # A generated score is performed even if it is not legal.
        score = Score.from_abc(plan.abc or "")
        if not score.report and not (job.suppress_warnings and request.abc):
            for conflict in find_request_conflicts(plan.request, score, config.tempos):
                logger.warning(f"warning: {request.id}: {conflict}")
    return plan


def plan_request(
    session: SongSession, request: SongRequest, sampling: Sampling, score_prefix: str = ""
) -> Task[SymbolicPlan]:
    """Generate the score, continuing from `score_prefix`, unless the request supplies one or its mode has none."""
    models, tokenizer = session.models, session.models.tokenizer
    abc = None if request.abc is None else load_user_score(request.abc, request.id).abc
    known_ids = tokenizer.encode(abc or score_prefix)
    remaining_count = models.get_remaining_tokens(request, known_ids)
    if request.cot == "off" or abc is not None:
        timing = {"seconds": 0, "output_tokens": 0, "external_prefix_tokens": len(known_ids)} if abc else {}
        return SymbolicPlan(request, abc, known_ids, prompts.build_prefix(request, tokenizer, known_ids), timing)

    prompt = prompts.build_planning_prompt(request, tokenizer) + known_ids
    params = build_sampling_params(
        models.model_config, Phase.SCORE, sampling.clamp_to_context(remaining_count), request
    )
    group = SequenceGroup([session.sequence], [prompt[-1]], params, Phase.SCORE)
    session.context.progress.get_score = lambda: tokenizer.decode(known_ids + get_content_ids(group))
    timing = yield from generate_tokens(session, group, [prompt])
    warn_if_truncated(group, request.id, timing)
    abc_ids = known_ids + get_content_ids(group)
    prefix = prompts.build_prefix(request, tokenizer, abc_ids)
    return SymbolicPlan(request, tokenizer.decode(abc_ids), abc_ids, prefix, timing, not group.has_ended)


def _plan_without_controls(session: SongSession, job: GenerationJob) -> Task[SymbolicPlan]:
    """An edit that keeps its parent's score reuses that score's ids, even if the score is not legal."""
    request, parent_plan = job.request, job.parent and job.parent.song.semantic.plan
    try:
        return (yield from plan_request(session, request, job.generation.abc, job.score_prefix))
    except ScoreError:
        if not parent_plan or request.abc != parent_plan.abc:
            raise
        prefix = prompts.build_prefix(request, session.models.tokenizer, parent_plan.abc_ids)
        return replace(parent_plan, request=request, prefix=prefix)


def _parse_score(plan: SymbolicPlan) -> Score:
    try:
        return Score.from_abc(plan.abc or "")
    except ScoreError as error:
        raise InputError(f"the model's score cannot be directed ({error}); try another seed") from None
