"""Labels → tokens is the inverse of what inference does with tokens."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from sheetsage2 import DEFAULT_PROMPTS, Labels, grammar
from sheetsage2.annotations import Interval, PlayedNote
from sheetsage2.events import Event, Onset, decode
from sheetsage2.labels import Count
from sheetsage2.notices import Notices
from sheetsage2.training.targets import timed_events, window_tokens
from sheetsage2.training.windows import drawn_tasks, known_throughout
from sheetsage2.transcription import Transcription
from sheetsage2.vocabulary import CHORDS, DURATIONS, KEYS, STRUCTURES, TASKS, Vocabulary
from sheetsage2.windows import Stitcher
from tests.sheetsage2.composing import VOCABULARY, labels_heard
from yue2_score import Meter, Score

SHORT = Vocabulary(12.0)
METERS = [Meter(2, 4), Meter(3, 4), Meter(4, 4), Meter(3, 8), Meter(6, 8)]


def performed(random):
    """A piece with a pickup, changing meters and a wavering tempo, and its length. Its beats lie on whole ticks."""
    meters = random.choices(METERS, k=random.randint(2, 14))
    counts = [Count(number + 1, meter) for meter in meters for number in range(meter.numerator)][random.randrange(2) :]
    beats = [tick / 100 for tick in accumulate(random.randint(30, 70) for _ in counts)]
    times = np.interp(np.arange(4 * len(beats) - 3) / 4, range(len(beats)), beats).tolist()
    seconds = beats[-1] + 0.2

    def intervals(classes):
        starts = [times[0], *sorted(random.sample(times[1:], random.randrange(6)))]
        return list(map(Interval, starts, [*starts[1:], seconds], random.sample(classes, len(starts))))

    def notes(track):
        spans = ((step, step + random.choice(DURATIONS[:7])) for step in range(len(times)) if random.random() < 0.3)
        return [PlayedNote(times[a], times[b], random.randrange(128), track) for a, b in spans if b < len(times)]

    return Labels(beats, counts, *map(intervals, (KEYS, CHORDS, STRUCTURES)), notes(0), notes(1)), seconds


def taught(labels, seconds, tasks, vocabulary=SHORT):
    """Inference with a model that has learned each window's training target, which must obey the grammar."""
    stitcher = Stitcher(vocabulary, seconds, tasks, 5120)
    while window := stitcher.next_window():
        end = min(window.start + vocabulary.window_seconds, seconds)
        tokens = window_tokens(vocabulary, labels, tasks, window.start, end)
        assert tokens[: len(window.prefix)] == window.prefix
        for index in range(tokens.index(vocabulary.out) + 1, len(tokens)):
            assert any(tokens[index] in block for block in grammar.get_allowed_blocks(vocabulary, tokens[:index]))
        stitcher.accept(tokens)
    assert not stitcher.warnings.lines()
    return stitcher


def joined(intervals):
    """A chord that is stated again at a downbeat is one chord."""
    starts = [intervals[0], *(later for earlier, later in pairwise(intervals) if later.label != earlier.label)]
    return [
        span._replace(end=end)
        for span, end in zip(starts, [*(s.start for s in starts[1:]), intervals[-1].end], strict=True)
    ]


@settings(max_examples=30)
@given(st.randoms(use_true_random=True))
def test_inference_reads_the_labels_back_from_their_tokens_across_windows(random):
    labels, seconds = performed(random)
    seconds = round(seconds, 2)
    events = taught(labels, seconds, DEFAULT_PROMPTS).events
    found = labels_heard(events, seconds)
    found = replace(found, keys=joined(found.keys), chords=joined(found.chords), sections=joined(found.sections))
    for name, expected in labels.arrays().items():
        np.testing.assert_allclose(found.arrays()[name], expected, atol=1e-6, err_msg=name)


@settings(max_examples=30)
@given(st.randoms(use_true_random=True))
def test_a_drawn_prompt_asks_only_for_what_is_annotated_and_gets_just_that(random):
    labels, seconds = performed(random)
    missing = random.sample(["counts", "keys", "chords", "sections", "vocal", "instrumental"], random.randrange(4))
    labels = replace(labels, **dict.fromkeys(missing))
    tasks = drawn_tasks(labels, np.random.default_rng(random.randrange(999)))
    barred = {
        "counts": ["downbeat_meter"],
        "keys": ["key"],
        "chords": ["chord_full", "chord_majmin"],
        "sections": ["structure"],
        "vocal": ["melody_vocal", "melody_full"],
        "instrumental": ["melody_full"],
    }
    assert not {task for name in missing for task in barred[name]} & {*tasks}
    events = [timed.event for timed in taught(labels, round(seconds, 2), tasks).events]
    fields = {SHORT.field(token) for event in events for token in event.tokens}
    assert fields - {"melody"} == {TASKS[task] for task in tasks} - {"melody"}
    assert "melody_full" in tasks or not any(onset.track for event in events for onset in event.melody)


def test_every_task_is_drawn_and_most_often_the_default_prompt():
    labels = Labels.from_score(Score.from_abc('X:1\nL:1/4\nK:C\nP:Verse\n"C"CDEF|'))
    prompts = [tuple(drawn_tasks(labels, np.random.default_rng(seed))) for seed in range(200)]
    assert {task for prompt in prompts for task in prompt} == {*TASKS}
    assert 80 < prompts.count(DEFAULT_PROMPTS) < 120


def test_a_window_opens_with_what_is_in_force_and_chords_return_at_downbeats():
    score = Score.from_abc('X:1\nM:2/4\nL:1/16\nQ:1/4=120\nK:Bb\nP:Chorus\n"Bb7"B6c2|d z3 "Gm"G4|z8|')
    tokens = window_tokens(VOCABULARY, Labels.from_score(score), DEFAULT_PROMPTS, 0.2, 2.2)
    assert decode(VOCABULARY, tokens, Notices()) == [
        Event(0, 0.3, Meter(2, 4), 2, "chorus", "Bb:major", "A#:7"),
        Event(2, melody=(Onset(72, 0, 1),)),
        Event(4, 0.8, position=0, chord="A#:7", melody=(Onset(74, 0),)),
        Event(8, 1.3, position=2, chord="G:min", melody=(Onset(67, 0, 3),)),
        Event(12, 1.8, position=0, chord="G:min"),
    ]


def test_a_gap_between_chords_has_none_unless_it_is_a_sliver():
    chords = [Interval(1, 1.9, "C:maj"), Interval(2.02, 3, "D:min"), Interval(4, 5, "E:min")]
    events = timed_events(Labels(range(7), chords=chords), ["timestamp", "chord_full"])
    assert [timed.event.chord for timed in events] == ["N", "C:maj", "D:min", "N", "E:min", "N", None]


def test_the_triad_task_names_chords_by_their_third():
    score = Score.from_abc('X:1\nL:1/4\nK:C\n"Cmaj7/E"C"C"C"Bm7b5"B"Gsus4"G|')
    events = timed_events(Labels.from_score(score), ["timestamp", "chord_majmin"])
    assert [timed.event.chord for timed in events] == ["C:maj", None, "B:min", "G:maj"]


@pytest.mark.parametrize(
    "body",
    [
        'M:4/4\nK:Eb\nP:Verse\n"Eb"E5F3G7A|"Bb7/Ab"B16-|\nP:Chorus\nK:F#m\n"F#m"B2d2z2c2"C#7"c8|\nM:3/4\n"D"d12|',
        'M:6/8\nK:Am\n"Am"A2B2c2e6|"E7"^G6z6|',
    ],
)
def test_a_score_comes_back_from_its_tokens(body):
    score = Score.from_abc(f"X:1\nL:1/16\nQ:1/4=75\n{body}")
    stitcher = taught(Labels.from_score(score), score.seconds, DEFAULT_PROMPTS)
    assert Transcription.from_windows(stitcher).score == score


def test_a_window_over_an_unannotated_span_is_not_asked_for_that_attribute():
    labels = Labels([0.0, 1, 2, 3, 4, 5], chords=[Interval(0, 2, "C:maj"), Interval(3, 6, "N")])
    assert [known_throughout(labels, *span).chords is None for span in [(0, 2.5), (1, 4), (3, 6)]] == [0, 1, 0]
