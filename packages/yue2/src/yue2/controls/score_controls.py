"""Key, tempo, duration and instrumental controls. They edit the score, because the model ignores them in the style."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

from yue2.controls.duration import find_vocal_sections, fit_to_duration
from yue2.lyrics import format_section_tags, has_words, split_sections
from yue2.protocol import FRAME_RATE, Sampling, SongRequest, is_integer_in_range, is_number_in_range, validate_field
from yue2_base import InputError
from yue2_score import MAX_TEMPO, Score, parse_key

MIN_TEMPO = 20
MIN_SECONDS = 4
MAX_SECONDS = 600
NO_VOCALS_STYLE = "no vocals, no singing, no choir, no spoken words"
STYLE_TEMPO_PATTERN = re.compile(r"(\d{2,3}(?:\.\d+)?) ?bpm", re.IGNORECASE)
STYLE_TEMPO_TOLERANCE = 0.08

# A performance may exceed the duration of its score by the larger of these two.
OVERRUN_SECONDS = 5
OVERRUN_FRACTION = 0.15


@dataclass(frozen=True)
class ScoreControls:
    """Changes to apply to a score before it is performed. An instance is falsy if it requests none.

    Attributes:
        instrumental: Move the melody to the instrumental voice, and keep only the section tags of the lyrics.
        key: The key to transpose to, such as "D" or "F#m".
        bpm: The tempo, in quarter notes per minute.
        seconds: The target duration.
    """

    instrumental: bool = False
    key: str | None = None
    bpm: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        validate_field(self, "instrumental", isinstance(self.instrumental, bool), "true or false")
        if self.bpm is not None:
            is_valid = is_integer_in_range(self.bpm, MIN_TEMPO, MAX_TEMPO)
            validate_field(self, "bpm", is_valid, f"from {MIN_TEMPO} to {MAX_TEMPO}")
        if self.seconds is not None:
            is_valid = is_number_in_range(self.seconds, MIN_SECONDS, MAX_SECONDS)
            validate_field(self, "seconds", is_valid, f"from {MIN_SECONDS} to {MAX_SECONDS}")
        if self.key is not None:
            object.__setattr__(self, "key", parse_key(str(self.key)))

    def __bool__(self) -> bool:
        return self != NO_CONTROLS

    def validate_request(self, request: SongRequest) -> None:
        """Raise InputError if these controls are known, before any sampling, not to apply to `request`."""
        if request.cot == "off":
            raise InputError("instrumental, key, bpm and seconds modify the score, so cot cannot be off")
        if request.abc:
            self.apply_to_request(request, Score.from_abc(request.abc))

    def build_replanning_prefix(self, score: Score) -> str:
        """Return an ABC header in `key` if `score` is in the other mode, and otherwise "".

        Transposition cannot turn major into minor, so the score must then be planned again from this header.
        """
        if self.key is None or self.key.endswith("m") == score.keys[0].name.endswith("m"):
            return ""
        header, _, _ = score.with_tempo(self.bpm or score.tempo).to_abc().partition("\nK:")
        return f"{header}\nK:{self.key}\n"

    def apply_to_request(self, request: SongRequest, score: Score, supported_tempos: Sequence[int] = ()) -> SongRequest:
        """Return a request that performs `score` with these controls applied.

        If the model has `supported_tempos`, the tempo is never scaled to fit `seconds`. A tempo that the model chose
        itself may be replaced by another supported one, if only that one fits.
        """
        try:
            return self._apply(request, score, allow_tempo_change=not supported_tempos and not self.bpm)
        except InputError:
            if not request.abc and not self.bpm:
                for tempo in supported_tempos:
                    with suppress(InputError):
                        return replace(self, bpm=tempo)._apply(request, score, allow_tempo_change=False)
            raise

    def _apply(self, request: SongRequest, score: Score, allow_tempo_change: bool) -> SongRequest:
        style, lyrics, cot = request.style, request.lyrics, request.cot
        if self.key:
            score = score.in_key(self.key)
        if self.bpm:
            score = score.with_tempo(self.bpm)
        if self.seconds:
            score, lyrics = fit_to_duration(score, lyrics, self.seconds, allow_tempo_change)
        if self.bpm or self.seconds:
            style = STYLE_TEMPO_PATTERN.sub(f"{score.tempo} BPM", style)
        if self.instrumental:
            lyrics = format_section_tags(section.label for section in score.sections)
            score = score.to_instrument()
            cot = select_cot(score)
            if NO_VOCALS_STYLE not in style:
                style = ", ".join(filter(None, ["Instrumental", style, NO_VOCALS_STYLE]))
        return replace(request, style=style, lyrics=lyrics, cot=cot, abc=score.to_abc())


NO_CONTROLS = ScoreControls()


def select_cot(score: Score) -> str:
    """Return the `cot` mode that describes `score`: "full" if it has chords, and otherwise "melody"."""
    return "full" if score.chords else "melody"


def fit_token_limits(sampling: Sampling, seconds: float) -> Sampling:
    """Return `sampling` with limits that neither truncate a performance of `seconds` nor pad it with silence."""
    max_seconds = seconds + max(OVERRUN_SECONDS, OVERRUN_FRACTION * seconds)
    min_tokens = min(sampling.min_tokens, round(FRAME_RATE * seconds / 2))
    return replace(sampling, min_tokens=min_tokens, max_tokens=round(FRAME_RATE * max_seconds))


def find_request_conflicts(request: SongRequest, score: Score, supported_tempos: Sequence[int] = ()) -> Iterator[str]:
    """Yield a message for each conflict between `score` and the style, the lyrics or the model's `supported_tempos`."""
    if supported_tempos and score.tempo not in supported_tempos:
        tempos = " or ".join(map(str, supported_tempos))
        yield f"this model plays only at {tempos} BPM, but the score has {score.tempo}; set the tempo with bpm"

    style_tempo = STYLE_TEMPO_PATTERN.search(request.style)
    if style_tempo and abs(float(style_tempo[1]) / score.tempo - 1) > STYLE_TEMPO_TOLERANCE:
        yield f"the style says {style_tempo[0]}, but the score has {score.tempo}; set the tempo with bpm"

    if has_words(request.lyrics) and not score.vocal:
        yield "there are lyrics, but the score has no vocal notes"
        return
    lyric_labels = _merge_repeats([part.label for part in split_sections(request.lyrics) if has_words(part.text)])
    vocal_labels = _merge_repeats([score.sections[index].label.lower() for index in find_vocal_sections(score)])
    if lyric_labels and vocal_labels and all(lyric_labels) and lyric_labels != vocal_labels:
        yield f"the lyrics have {', '.join(lyric_labels)}, but the score sings {', '.join(vocal_labels)}"


def _merge_repeats(labels: list[str]) -> list[str]:
    return [label for label, _ in groupby(labels)]
