"""A score at a glance."""

from dataclasses import dataclass

from yue2_score.chords import NO_CHORD
from yue2_score.edits import within
from yue2_score.errors import count
from yue2_score.pitch import pitch_name
from yue2_score.score import Score


def summary(score: Score) -> dict[str, str]:
    minutes, seconds = divmod(round(score.seconds), 60)
    spans = zip(score.sections, score.section_bars(), strict=False)
    voices = {}
    for name, notes in (("vocal", score.vocal), ("instrumental", score.instrumental)):
        pitches = [note.pitch for note in notes]
        ends = [pitch_name(end(pitches), score.keys[0].name) for end in (min, max)] if notes else []
        voices[name] = f"{count(len(notes), 'note')}, {' to '.join(ends)}" if notes else "silent"
    return {
        "key": " → ".join(key.name for key in score.keys),
        "meter": ", ".join(dict.fromkeys(str(meter) for meter in score.meters)),
        "tempo": f"{score.tempo} quarter notes a minute",
        "length": f"{minutes}:{seconds:02}, {count(len(score.meters), 'bar')}",
        "sections": ", ".join(f"{s.label} ({bars.start}–{bars.stop - 1})" for s, bars in spans if bars) or "none",
        **voices,
        "chords": " ".join(dict.fromkeys(chord.symbol for chord in score.chords)) or "none",
    }


@dataclass(frozen=True)
class Part:
    """A section: its bars, its written times in seconds, and its chords, such as "C | Am F"."""

    label: str
    first_bar: int
    last_bar: int
    start: float
    end: float
    chords: str


def outline(score: Score) -> list[Part]:
    def chords(bar: int) -> str:
        return " ".join(chord.symbol for chord in within(score.chords, *score.barlines[bar - 1 : bar + 1])) or NO_CHORD

    def seconds(bar: int) -> float:
        return float(score.barlines[bar - 1] * 60 / score.tempo)

    return [
        Part(section.label, bars[0], bars[-1], seconds(bars.start), seconds(bars.stop), " | ".join(map(chords, bars)))
        for section, bars in zip(score.sections, score.section_bars(), strict=False)
        if bars
    ]
