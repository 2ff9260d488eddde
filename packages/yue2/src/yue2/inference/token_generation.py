"""Running one autoregressive phase, the score or the codes, to its end."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any

from yue2.inference.session import SongSession
from yue2.inference.token_decoder import Phase
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.scheduler import Task
from yue2_base.inference.sequence import SequenceGroup

CALLBACK_NAMES = {Phase.SCORE: "abc", Phase.CODES: "semantic"}  # The official package's.

logger = logging.getLogger(__name__)


def get_content_ids(group: SequenceGroup) -> list[int]:
    """The output without its end id."""
    return group.output_ids[:-1] if group.has_ended else group.output_ids[:]


def generate_tokens(
    session: SongSession,
    group: SequenceGroup,
    prompts: list[list[int]],
    expected_count: float | None = None,
    on_tokens: Callable[[], Task[None]] | None = None,
) -> Task[dict[str, Any]]:
    """Prefill one prompt for each sequence of `group`, decode until it finishes, and return the timing record.

    `expected_count` only scales the progress bar. `on_tokens` runs whenever there are new tokens.
    """
    phase, context, runner = Phase(group.grammar_state), session.context, session.models.runner
    start_time, first_token_time = perf_counter(), None
    reported_count = initial_count = len(group.output_ids)
    with session.track_progress(phase.name.lower(), expected_count, "tokens", context.show_token_progress) as advance:
        for sequence, prompt in zip(group.sequences, prompts, strict=True):
            yield Prefill(sequence, prompt[:-1], on_chunk=lambda: advance(0))
            advance(0)
        prefill_seconds = perf_counter() - start_time
        while not group.is_finished:
            yield group
            last_token_time = perf_counter()
            first_token_time = first_token_time or last_token_time
            new_ids, reported_count = group.output_ids[reported_count:], len(group.output_ids)
            if context.on_token:
                for token_id in new_ids:
                    context.on_token(CALLBACK_NAMES[phase], token_id)
                    advance(1)
            else:
                advance(len(new_ids))
            if on_tokens:
                yield from on_tokens()
    assert first_token_time
    seconds, output_count = last_token_time - start_time, reported_count - initial_count
    return {
        "seconds": seconds,
        "prefill_seconds": prefill_seconds,
        "ttft_seconds": first_token_time - start_time,
        "output_tokens": output_count,
        "content_tokens": len(get_content_ids(group)),
        "output_tps": output_count / seconds,
        "prefix_tokens": len(prompts[0]),
        "cfg_branches": len(prompts),
        "execution": runner.execution_mode,
        "attention": runner.attention_backend,
    }


def warn_if_truncated(group: SequenceGroup, song_id: str, timing: dict[str, Any]) -> None:
    if not group.has_ended:
        name, token_count = Phase(group.grammar_state).name.lower(), timing["output_tokens"]
        logger.warning(
            f"warning: {song_id}: the {name} stopped at the budget of {token_count:,} tokens, so the song is cut short"
        )
