"""Running tasks and forced tokens on the engine."""

from collections import Counter
from contextlib import ExitStack

import torch

from tests.support import assert_within
from yue2_base.devices import exact_inference
from yue2_base.inference.block_allocator import NULL_PAGE
from yue2_base.inference.engine import Engine
from yue2_base.inference.graph_runner import GraphModelRunner
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.paged_kv_cache import count_pages
from yue2_base.inference.sequence import SamplingParams, SequenceGroup


def run_tasks(runner, tasks, max_batch_size=64):
    """The result or the exception of each task, in their order."""
    outcomes = dict(outcome for step in Engine(runner).iterate_steps(tasks, max_batch_size) for outcome in step)
    return [outcomes[index] for index in range(len(outcomes))]


def decode_group(runner, prompts, params, grammar_state=0):
    """A task that decodes one prompt, or a guided pair, and returns the finished group."""
    with ExitStack() as stack:
        sequences = [stack.enter_context(runner.cache.open_sequence()) for _ in prompts]
        for sequence, prompt in zip(sequences, prompts, strict=True):
            yield Prefill(sequence, prompt[:-1])
        group = SequenceGroup(sequences, [prompt[-1] for prompt in prompts], params, grammar_state)
        while not group.is_finished:
            yield group
    return group


def run_task(runner, task):
    (outcome,) = run_tasks(runner, [task])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def prefill(runner, sequence, token_ids, encoder_sequence=None):
    request = Prefill(sequence, list(token_ids), encoder_sequence)
    with exact_inference(runner.cache.layout.device):
        while not runner.prefill_chunk(request):
            pass


def compute_next_logits(runner, group):
    """The (sequences, columns) logits of one decode step, by the path that sampling uses."""
    with exact_inference(runner.cache.layout.device):
        for sequence in group.sequences:
            runner.cache.reserve(sequence, 1)
        if not isinstance(runner, GraphModelRunner):
            return runner.compute_logits([group])[0][0].float()
        states = runner.decoder.grammar.find_reachable_states({group.grammar_state})
        runner.decoder.load_weights(states)
        batch, step = runner._get_graph([group], states, runner.modes[0])
        batch.upload([group])
        return step()[: len(group.sequences)].float().cpu().clone()


def compute_forced_logits(runner, prefix_ids, forced_ids, grammar_state, encoder_sequence=None):
    """(len(forced_ids), columns): the logits after each forced token, which is decoded after a prefill."""
    with runner.cache.open_sequence() as sequence:
        prefill(runner, sequence, prefix_ids, encoder_sequence)
        params, rows = SamplingParams(end_id=0, max_tokens=1), []
        for token_id in forced_ids:
            group = SequenceGroup([sequence], [token_id], params, grammar_state, encoder_sequence=encoder_sequence)
            rows.append(compute_next_logits(runner, group))
            sequence.token_ids.append(token_id)
    return torch.cat(rows)


def assert_pages_are_consistent(cache):
    owner_counts = Counter(page for sequence in cache.sequences for page in sequence.block_table)
    allocator = cache.allocator
    assert NULL_PAGE not in owner_counts
    assert allocator.reference_counts[1:] == [owner_counts[page] for page in range(1, allocator.page_count)]
    assert sorted([NULL_PAGE, *owner_counts, *allocator._free_pages]) == list(range(allocator.page_count))
    assert all(len(pool) >= allocator.page_count for layer in cache.layers for pool in layer)
    for sequence in cache.sequences:
        assert count_pages(len(sequence)) <= len(sequence.block_table) == len(set(sequence.block_table))


def assert_same_song(song, expected):
    assert song.semantic.plan.abc_ids == expected.semantic.plan.abc_ids
    assert song.semantic.tokens == expected.semantic.tokens
    assert_within(song.audio, expected.audio, 3e-4)


def get_execution_modes(song):
    """Those that its timing records, for the token phases and after the flow."""
    timing = song.timing
    return {record["execution"] for record in (timing, timing["abc"], timing["semantic"]) if "execution" in record}
