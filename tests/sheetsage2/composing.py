"""Decoder outputs without a model: the reference's, composed songs, and whatever the grammar admits."""

from bisect import bisect_left
from dataclasses import replace

from sheetsage2 import grammar
from sheetsage2.annotations import Annotations
from sheetsage2.events import Event, Onset, encode
from sheetsage2.labels import Count, Labels, chord_class
from sheetsage2.notices import Notices
from sheetsage2.transcription import Transcription
from sheetsage2.vocabulary import DEFAULT_PROMPTS, Vocabulary
from sheetsage2.windows import Stitcher
from tests.support import SHEETSAGE2
from yue2_score import ChordLabel, Meter

VOCABULARY = Vocabulary()
MAX_TOKENS = 5120
SONGS = SHEETSAGE2.facts["songs"]
QUARTER = 3  # The duration bin of four steps.


def replayed(name):
    song = SONGS[name]
    stitcher = Stitcher(VOCABULARY, song["duration"], song["prompts"], MAX_TOKENS, song["overlap"], song["lookahead"])
    for window in song["windows"]:
        stitcher.accept(window["tokens"])
    assert stitcher.next_window() is None
    return stitcher


def pulse(numbers, seconds=0.5):
    """A beat of 4/4 in C major for each number, each with a note."""
    events = [
        Event(4 * index, index * seconds, position=2 * (number - 1), melody=(Onset(60 + 2 * (index % 3), 0, QUARTER),))
        for index, number in enumerate(numbers)
    ]
    return [replace(events[0], meter=Meter(4, 4), key="C:major"), *events[1:]]


def song_of(seconds):
    """At 120 beats a minute, with a chord in each bar."""
    events = pulse([1, 2, 3, 4] * (seconds // 2))
    return [replace(event, chord="A#:maj") if event.position == 0 else event for event in events]


def transcribed(events, duration, prompts=DEFAULT_PROMPTS, melody_only=False):
    """One window that holds these events."""
    stitcher = Stitcher(VOCABULARY, duration, prompts, MAX_TOKENS)
    stitcher.accept([*VOCABULARY.prompt(prompts), *encode(VOCABULARY, events), VOCABULARY.eos])
    return Transcription.from_windows(stitcher, melody_only)


def stitched(song, duration, max_tokens=MAX_TOKENS, vocabulary=VOCABULARY, **margins):
    """As by a faultless model, which hears `song`: events that all have timestamps, from the recording's start."""
    stitcher = Stitcher(vocabulary, duration, DEFAULT_PROMPTS, max_tokens, **margins)
    times = [event.timestamp for event in song]
    while window := stitcher.next_window():
        first, stop = bisect_left(times, window.accept_start), bisect_left(times, window.start + window.stop_time)
        origin = song[first - 1 if window.prefix[-1] != vocabulary.out else first].step
        new = [replace(e, step=e.step - origin, timestamp=e.timestamp - window.start) for e in song[first:stop]]
        stitcher.accept([*(window.prefix + encode(vocabulary, new))[:max_tokens], vocabulary.eos])
    return stitcher


def babble(stitcher, random):
    """Decode each window at random within the grammar, and yield it. `random` also picks what kind of nonsense."""
    vocabulary = stitcher.vocabulary
    weights = {block: random.random() + 0.01 for block in grammar.get_allowed_blocks(vocabulary, [vocabulary.out])}
    weights |= {vocabulary.duration: 1, range(vocabulary.eos, vocabulary.eos + 1): random.choice([0, 0.02])}
    reach = {block: random.choice([2, 9, len(block)]) for block in weights} | {vocabulary.time: len(vocabulary.time)}
    rising = random.random() < 0.5
    while window := stitcher.next_window():
        tokens, tick = list(window.prefix), round((window.accept_start - window.start) * vocabulary.time_hz)
        while len(tokens) < stitcher.max_tokens and tokens[-1] != vocabulary.eos:
            blocks = grammar.get_allowed_blocks(vocabulary, tokens)
            (block,) = random.choices(blocks, [weights[block] for block in blocks])
            tokens.append(random.choice(block[: reach[block]]))
            if block == vocabulary.time:
                tick = min(tick + random.randrange(40), len(block) - 1) if rising else block.index(tokens[-1])
                tokens[-1] = block[tick]
                tokens += [vocabulary.eos] * (tick / vocabulary.time_hz >= window.stop_time)
        stitcher.accept(tokens + [vocabulary.eos] * (tokens[-1] != vocabulary.eos))
        yield window


def labels_heard(events, seconds):
    heard = Annotations.from_events(events, seconds, Notices())
    chords = [c if c.label == "N" else c._replace(label=chord_class(ChordLabel.parse(c.label))) for c in heard.chords]
    beats, counts = [beat.time for beat in heard.beats], [Count(beat.number, beat.meter) for beat in heard.beats]
    return Labels(
        *(each or None for each in (beats, counts, heard.keys, chords, heard.sections)), *map(heard.track, (0, 1))
    )
