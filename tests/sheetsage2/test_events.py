import pytest

from sheetsage2.events import Event, decode, encode
from sheetsage2.notices import Notices
from sheetsage2.records import event_record
from sheetsage2.timing import Clock
from tests.sheetsage2.composing import SONGS, VOCABULARY
from tests.support import SHEETSAGE2
from yue2_score import Meter

CASES = SHEETSAGE2.facts["parsing"]


def read(tokens):
    warnings = Notices()
    return decode(VOCABULARY, tokens, warnings), warnings.lines()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "events" in case])
def test_tokens_give_the_official_events_and_warn_when_it_does(name):
    events, warnings = read(CASES[name]["tokens"])
    assert [event_record(event, VOCABULARY) for event in events] == CASES[name]["events"]
    assert bool(warnings) == bool(CASES[name]["warning"])


@pytest.mark.parametrize(
    ("name", "expected", "cause"),
    [
        ("no_leading_shift", [Event(0, 0.0)], "without a shift"),
        ("meter_without_position", [Event(0, 0.0, Meter(4, 4)), Event(4, 2.0)], "meter without a beat"),
    ],
)
def test_what_the_official_code_refuses_is_read_with_a_warning(name, expected, cause):
    events, (warning,) = read(CASES[name]["tokens"])
    assert events == expected
    assert cause in warning


def test_events_encode_to_the_tokens_they_came_from():
    for song in SONGS.values():
        for tokens in (window["tokens"] for window in song["windows"]):
            assert [*VOCABULARY.prompt(song["prompts"]), *encode(VOCABULARY, read(tokens)[0]), VOCABULARY.eos] == tokens


@pytest.mark.parametrize(("step", "shifts"), [(0, [0]), (256, [256]), (257, [256, 1]), (512, [256, 256])])
def test_a_long_gap_takes_the_fewest_shifts(step, shifts):
    assert encode(VOCABULARY, [Event(step)]) == [VOCABULARY.shift[shift] for shift in shifts]


def test_the_clock_interpolates_and_goes_on_at_the_median_pace_within_the_window():
    clock = Clock([Event(4, 1.0), Event(8, 2.0), Event(12, 9.0), Event(12, 4.0), Event(16, 5.0)], window_seconds=6.0)
    assert [clock(step) for step in (0, 2, 6, 10, 18, 99)] == [0.0, 0.5, 1.5, 3.0, 5.5, 6.0]
    assert Clock([Event(0, 2.0), Event(4, 1.0)], 6.0)(8) == 1.5
    assert Clock([], 6.0)(8) == 1.0
