import mir_eval
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from yue2_base import InputError
from yue2_eval import transcription as metrics
from yue2_eval.transcription import Segments
from yue2_eval.transcription.annotations import section_class
from yue2_eval.transcription.pooled import TranscriptionScores


def segments(*items):
    """Times and labels in turn: 0, "C:maj", 4, "G:maj", 8."""
    times = np.array(items[::2], dtype=float)
    return Segments(np.column_stack([times[:-1], times[1:]]), list(items[1::2]))


@st.composite
def labelled(draw, labels):
    times = np.array(sorted(draw(st.sets(st.integers(0, 3000), min_size=2, max_size=12)))) / 50 + draw(
        st.floats(0, 0.01)
    )
    return Segments(np.column_stack([times[:-1], times[1:]]), [draw(st.sampled_from(labels)) for _ in times[1:]])


CHORDS = labelled(["N", "X", "C:maj", "C:7/3", "C:min", "B#:maj", "C:sus4", "A:min7", "G:dim"])
SECTIONS = labelled(["intro", "verse", "chorus", "silence"])
NOTES = st.lists(st.tuples(st.integers(0, 60).map(lambda n: n / 100), st.integers(6000, 6200).map(lambda n: n / 100.3)))


def test_beats_match_within_70_ms_and_not_before_5_s():
    beats = np.arange(0, 10, 0.5)
    assert metrics.beat_f1(beats, beats + 0.069) == 1
    assert metrics.beat_f1(beats, beats + 0.071) == 0
    assert metrics.beat_f1(beats, beats[beats >= 5][::-1]) == 1
    assert metrics.beat_f1(beats, beats[::2]) == pytest.approx(2 / 3)
    assert metrics.beat_f1(beats, beats[beats < 5]) == 0


@pytest.mark.parametrize(
    ("reference", "credited"),
    [
        ("C major", {"C major": 1, "G major": 0.5, "F major": 0.5, "A minor": 0.3, "C minor": 0.2}),
        ("Gb:min", {"F# minor": 1, "C# minor": 0.5, "B minor": 0.5, "A major": 0.3, "F# major": 0.2}),
    ],
)
def test_five_keys_of_24_earn_credit_the_subdominant_among_them(reference, credited):
    tonics = "C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B"
    keys = [f"{tonic} {mode}" for tonic in tonics for mode in ("major", "minor")]
    assert {key: score for key in keys if (score := metrics.key_score(reference, key))} == credited


def test_chords_outside_the_vocabulary_leave_a_tracks_denominator_but_not_its_weight():
    first = metrics.evaluate("chord", segments(0, "C:maj", 2, "C:sus4", 28, "N", 30), segments(0, "C:7", 40))
    second = metrics.evaluate("chord", segments(5, "A:min", 15), segments(0, "A:min7/b3", 15))
    assert first == {"chord_majmin": (0.5, 30)}
    assert metrics.pool([first, second]) == {"chord_majmin": (0.5 * 30 + 10) / 40}


@pytest.mark.filterwarnings("ignore:No reference chords")
@given(CHORDS, CHORDS)
def test_chord_recall_is_mir_evals(reference, estimate):
    start, end = reference.intervals.min(), reference.intervals.max()
    if not (start < estimate.intervals.max() and estimate.intervals.min() < end):
        return  # mir_eval cannot score an estimate that lies outside.
    intervals, labels = mir_eval.util.adjust_intervals(estimate.intervals, [*estimate.labels], start, end, "N", "N")
    intervals, *labels = mir_eval.util.merge_labeled_intervals(*reference, intervals, labels)
    expected = mir_eval.chord.weighted_accuracy(mir_eval.chord.majmin(*labels), np.diff(intervals)[:, 0])
    assert metrics.chord_recall(reference, estimate).score == pytest.approx(expected)


def test_section_names_fall_into_seven_classes():
    names = {
        "verse": ["Verse 2", "pre-chorus", "prechorus", "Pre Chorus", "rap"],
        "chorus": ["post-chorus", "theme", "Refrain"],
        "outro": ["fade-out", "pre-outro", "ending"],
        "inst": ["interlude", "solo", "instrumental", "loop"],
        "intro": ["intro", "fadein"],
        "bridge": ["bridge", "transition"],
        "silence": ["Silence", "end"],
    }
    assert all(section_class(name) == each for each in names for name in names[each])


def test_section_frames_and_boundaries_are_pooled_over_the_references_whole_length():
    cut_short = metrics.evaluate(
        "structure", segments(0, "verse", 10, "chorus", 20, "chorus", 30), segments(0, "pre-chorus", 12, "chorus", 25)
    )
    too_long = metrics.evaluate("structure", segments(0, "intro", 10), segments(0, "intro", 20, "outro", 50))
    assert metrics.pool([cut_short, too_long]) == pytest.approx(
        {
            "section_accuracy": (115 + 50) / (150 + 50),
            "boundary_f1_0.5s": 2 * (2 + 2) / (8 + 4),
            "boundary_f1_3s": 2 * (3 + 2) / (8 + 4),
        }
    )


@given(SECTIONS, SECTIONS, st.sampled_from([0.5, 3]))
def test_a_tracks_boundary_f1_is_mir_evals(reference, estimate, window):
    end = reference.intervals.max()
    padded = [mir_eval.util.adjust_intervals(x.intervals, None, 0, end)[0] for x in (reference, estimate)]
    expected = mir_eval.segment.detection(*(x[x[:, 0] < x[:, 1]] for x in padded), window)[2]
    assert metrics.boundary_f1(reference, estimate, window).score == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "score"),
    [((0.05, 0), 1), ((0.051, 0), 0), ((0, -24), 1), ((0, 11.6), 1), ((0, -0.4), 1), ((0, 12.6), 0), ((0, 7), 0)],
)
def test_notes_match_within_50_ms_and_50_cents_in_any_octave(change, score):
    notes = np.column_stack([np.arange(500) * 0.3, 48 + np.arange(500) % 25])
    assert metrics.melody_f1(notes, notes[::-1] + change) == score


@pytest.mark.filterwarnings("ignore:.*notes are empty")
@given(NOTES, NOTES, st.integers(-2, 2))
def test_melody_f1_is_mir_evals_once_the_octave_is_right(reference, estimate, octaves):
    reference, estimate = np.reshape(reference, (-1, 2)), np.reshape(estimate, (-1, 2))
    both = [part for x in (reference, estimate) for part in (x[:, :1] + [0, 1], mir_eval.util.midi_to_hz(x[:, 1]))]
    expected = mir_eval.transcription.precision_recall_f1_overlap(*both, offset_ratio=None)[2]
    assert metrics.melody_f1(reference, np.add(estimate, [0, 12 * octaves])) == pytest.approx(expected)


def test_no_estimate_earns_nothing_even_for_silence_and_keeps_its_weight():
    assert metrics.evaluate("chord", segments(0, "N", 8), None) == {"chord_majmin": (0, 8)}
    assert list(metrics.evaluate("structure", segments(0, "silence", 8), None).values()) == [(0, 40), (0, 2), (0, 2)]
    assert metrics.evaluate("key", "C major", None) == {"key_score": (0, 1)}


def test_a_reference_must_have_an_end():
    with pytest.raises(InputError, match="when it ends"):
        metrics.evaluate("structure", segments(0, "verse", np.inf), segments(0, "verse", 9))


@given(st.lists(st.tuples(SECTIONS, st.none() | SECTIONS), min_size=2, max_size=4))
def test_torchmetrics_pools_across_ranks_as_the_functions_do(tracks):
    ranks = TranscriptionScores("structure"), TranscriptionScores("structure")
    for index, track in enumerate(tracks):
        ranks[index % 2].update(*track)
    ranks[0].merge_state(ranks[1])
    expected = metrics.pool(metrics.evaluate("structure", *track) for track in tracks)
    assert {name: value.item() for name, value in ranks[0].compute().items()} == pytest.approx(expected, abs=1e-6)


def test_torchmetrics_takes_tensors():
    assert TranscriptionScores("beat")(torch.arange(5.0, 9), torch.arange(5.0, 7))["beat_f1"] == pytest.approx(2 / 3)
