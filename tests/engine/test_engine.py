"""Scheduling and fault isolation, on the eager runner and on the paged graph runner."""

from concurrent.futures import Future
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.engine.support import assert_pages_are_consistent, decode_group, run_task, run_tasks
from tests.yue2.runners import create_runner
from yue2.inference.token_decoder import Phase
from yue2_base import InputError
from yue2_base.inference import model_runner, paged_kv_cache
from yue2_base.inference.engine import Engine
from yue2_base.inference.execution import ExecutionMode
from yue2_base.inference.model_runner import Prefill
from yue2_base.inference.scheduler import WorkUnit
from yue2_base.inference.sequence import SamplingParams

PROMPTS = [[5, 6, 7], list(range(20, 39)), list(range(100, 109))]
PLAIN_MODE = ExecutionMode("torch-eager", uses_graph=False)


@pytest.fixture(autouse=True)
def use_small_pages(monkeypatch):
    monkeypatch.setattr(paged_kv_cache, "PAGE_SIZE", 8)
    monkeypatch.setattr(paged_kv_cache, "release_memory", lambda _: None)
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK_TOKENS", 8)


@pytest.fixture(params=["contiguous", "paged"])
def runner(request, tiny_model, use_execution_modes):
    if request.param == "paged":
        use_execution_modes(PLAIN_MODE)
    runner = create_runner(tiny_model)
    yield runner
    assert not runner.cache.sequences
    runner.cache.release_unused_memory()
    assert runner.cache.allocated_bytes == create_runner(tiny_model).cache.allocated_bytes


def decode_tokens(runner, prompt, token_count, negative_prompt=None, **fields):
    params = replace(SamplingParams(end_id=0, max_tokens=token_count, guidance_scale=2), **fields)
    group = yield from decode_group(runner, [prompt, *filter(None, [negative_prompt])], params, Phase.CODES)
    return group.output_ids


def record_waits(task, events, name):
    for wait in task:
        yield wait
        events.append((name, type(wait).__name__))


def run_work_units(unit_count, is_cancelled=None):
    for _ in range(unit_count):
        yield WorkUnit(is_cancelled)
        if is_cancelled and is_cancelled():
            raise InterruptedError


def test_a_late_task_replaces_one_that_ends_early_and_no_tokens_change(runner):
    cases = [(PROMPTS[0], 12, PROMPTS[2]), (PROMPTS[1], 3), (PROMPTS[2], 4)]
    expected = [run_task(runner, decode_tokens(runner, *case)) for case in cases]
    steps = Engine(runner).iterate_steps([decode_tokens(runner, *case) for case in cases], max_batch_size=2)
    assert [outcome for step in steps for outcome in step] == [(index, expected[index]) for index in (1, 2, 0)]


def test_tokens_after_the_end_id_are_discarded(runner):
    tokens = run_task(runner, decode_tokens(runner, PROMPTS[0], 8))
    ended, other = run_tasks(runner, [decode_tokens(runner, PROMPTS[0], 8, end_id=end_id) for end_id in (tokens[2], 0)])
    assert (ended, other) == (tokens[: tokens.index(tokens[2]) + 1], tokens)


def test_units_of_work_alternate_with_decode_steps(runner):
    runner.steps_per_work_unit = 2
    engine, token_counts = Engine(runner), []

    def record_token_counts():
        for _ in range(4):
            yield WorkUnit()
            token_counts.append(engine.sampled_token_count)

    list(engine.iterate_steps([record_token_counts(), decode_tokens(runner, PROMPTS[0], 10)], 2))
    assert (token_counts, engine.sampled_token_count) == ([0, 2, 4, 6], 10)


def test_units_of_work_run_in_first_come_order(runner):
    events = []
    run_tasks(runner, [record_waits(run_work_units(2), events, name) for name in "ab"])
    assert [name for name, _ in events] == list("aabb")


def test_a_queued_task_is_cancelled_without_waiting_for_its_turn(runner):
    steps = Engine(runner).iterate_steps([run_work_units(5), run_work_units(5, lambda: True)], 2)
    ((index, error),) = next(steps)
    assert (index, type(error), list(steps)[-1]) == (1, InterruptedError, [(0, None)])


def test_a_prefill_is_cancelled_between_chunks(runner):
    lengths = []

    def prefill_until_cancelled():
        def cancel():
            lengths.append(len(sequence))
            raise InterruptedError

        with runner.cache.open_sequence() as sequence:
            yield Prefill(sequence, PROMPTS[1], on_chunk=cancel)

    error, tokens = run_tasks(runner, [prefill_until_cancelled(), decode_tokens(runner, PROMPTS[1], 3)])
    assert (type(error), lengths) == (InterruptedError, [8])
    assert tokens == run_task(runner, decode_tokens(runner, PROMPTS[1], 3))


def test_a_task_that_waits_for_a_future_leaves_the_batch(runner):
    future = Future()

    def wait_for_result():
        yield future
        return future.result()

    def decode_then_set_result():
        future.set_result((yield from decode_tokens(runner, PROMPTS[0], 3)))

    tokens, _ = run_tasks(runner, [wait_for_result(), decode_then_set_result()], max_batch_size=1)
    assert len(tokens) == 3


def test_closing_the_iterator_frees_every_sequence(runner):
    steps = Engine(runner).iterate_steps([decode_tokens(runner, prompt, 50) for prompt in PROMPTS], 3)
    next(steps)
    assert len(runner.cache.sequences) == 3
    steps.close()


def test_a_refused_reservation_ends_only_its_task(runner):
    def request_memory(required_bytes, preferred_bytes):
        if required_bytes > 512 * runner.cache.layout.bytes_per_token:
            raise InputError("over budget")
        return required_bytes

    runner.cache.request_memory = request_memory
    tokens, error = run_tasks(runner, [decode_tokens(runner, prompt, 3) for prompt in (PROMPTS[0], [1] * 520)])
    assert (str(error), tokens) == ("over budget", run_task(runner, decode_tokens(runner, PROMPTS[0], 3)))


def test_if_the_batch_exceeds_the_budget_only_the_newest_task_ends(runner):
    def load_modules(names):
        if "code_head" in names and len(runner.cache.sequences) > 2:
            raise InputError("over budget")

    runner.decoder.load_modules = load_modules
    *tokens, error = run_tasks(runner, [decode_tokens(runner, prompt, 3) for prompt in PROMPTS])
    assert str(error) == "over budget"
    assert tokens == [run_task(runner, decode_tokens(runner, prompt, 3)) for prompt in PROMPTS[:2]]


def test_a_task_that_breaks_the_shared_pass_ends_alone(runner):
    prompts = [PROMPTS[0], [5, 6, 10**6], PROMPTS[2]]  # Only a decode step reads a prompt's last token.
    first, error, last = run_tasks(runner, [decode_tokens(runner, prompt, 3) for prompt in prompts])
    assert isinstance(error, IndexError)
    assert [first, last] == [run_task(runner, decode_tokens(runner, prompt, 3)) for prompt in prompts[::2]]


def test_non_finite_logits_end_only_their_task(runner, tiny_model):
    def corrupt_token(module, inputs, output):
        return output.masked_fill((inputs[0] == 21)[:, None], float("nan"))

    with tiny_model.token_embedding.register_forward_hook(corrupt_token):
        tokens, error = run_tasks(runner, [decode_tokens(runner, prompt, 3) for prompt in PROMPTS[:2]])
    assert "logits are not finite at token 1 (dtype=float32)" in str(error)
    assert tokens == run_task(runner, decode_tokens(runner, PROMPTS[0], 3))  # On pages that now hold NaN.


def test_any_order_of_admission_and_cancellation_keeps_pages_and_tokens(tiny_model, use_execution_modes):
    eager_runner = create_runner(tiny_model)
    use_execution_modes(PLAIN_MODE)

    @cache
    def get_expected_tokens(prompt_index, is_guided):
        task = decode_tokens(eager_runner, PROMPTS[prompt_index], 6, PROMPTS[0] * is_guided)
        return run_task(eager_runner, task)

    class EngineMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.runner = create_runner(tiny_model)
            self.runner.max_step_count = 2
            self.engine, self.expected_tokens = Engine(self.runner), {}

        @rule(prompt_index=st.integers(1, 2), token_count=st.integers(1, 6), is_guided=st.booleans())
        def admit(self, prompt_index, token_count, is_guided):
            task = decode_tokens(self.runner, PROMPTS[prompt_index], token_count, PROMPTS[0] * is_guided)
            tokens = get_expected_tokens(prompt_index, is_guided)[:token_count]
            self.expected_tokens[self.engine.add_request(task)] = tokens

        @rule(step_count=st.integers(1, 3))
        def run_steps(self, step_count):
            for _ in range(step_count):
                for index, outcome in self.engine.step():
                    assert outcome == self.expected_tokens.pop(index)

        @precondition(lambda self: self.engine.scheduler.requests)
        @rule(data=st.data())
        def cancel(self, data):
            request = data.draw(st.sampled_from(list(self.engine.scheduler.requests)))
            self.expected_tokens[request.index] = error = InterruptedError()
            self.engine._resume(request, error)

        @rule()
        def compact(self):
            self.runner.cache.release_unused_memory()

        @invariant()
        def check_pages(self):
            assert_pages_are_consistent(self.runner.cache)

        def teardown(self):
            while self.engine.has_requests:
                self.run_steps(1)
            allocator = self.runner.cache.allocator
            assert (self.expected_tokens, allocator.free_page_count) == ({}, allocator.page_count - 1)

    run_state_machine_as_test(EngineMachine, settings=settings(max_examples=12, stateful_step_count=15))
