"""Fitting a score and its lyrics to a target duration. The final section is kept, so the song keeps its ending."""

from collections import Counter
from itertools import accumulate, cycle
from typing import NamedTuple

from yue2.lyrics import format_section_tags, has_words, split_sections
from yue2_base import InputError
from yue2_score import Score

# Fractions of the target duration.
DURATION_TOLERANCE = 0.06  # An error up to this needs no further adjustment.
MAX_DURATION_ERROR = 0.1  # The largest error that is accepted at a fixed tempo.
MAX_TEMPO_CHANGE = 0.15

# Limits on an unsung intro or outro when a score is shortened.
MAX_INTRO_OUTRO_BARS = 4
MAX_INTRO_OUTRO_FRACTION = 0.15

REMOVED_LABEL = "cut"  # A temporary section label for bars that are about to be dropped.


class _Arrangement(NamedTuple):
    section_order: list[int]  # Indices into the sections of the source score.
    score: Score


def fit_to_duration(score: Score, lyrics: str, seconds: float, allow_tempo_change: bool) -> tuple[Score, str]:
    """Return `score` fitted to a duration of `seconds`, and the matching lyrics.

    Sections are dropped or repeated first. If the error still exceeds `DURATION_TOLERANCE`, bars are removed, and
    finally the tempo is changed.

    Raises:
        InputError: No arrangement is close enough to `seconds`.
    """
    if not score.sections or score.sections[0].onset:
        first_label = "intro" if score.sections else "verse"
        score = score.with_sections({1: first_label} | _get_labels_by_bar(score))
    if score.seconds > seconds * (1 + DURATION_TOLERANCE) and find_vocal_sections(score):
        score = _shorten_intro_and_outro(score, seconds)

    arrangements = [_arrange(score, seconds, shortfall) for shortfall in (DURATION_TOLERANCE, MAX_DURATION_ERROR)]
    section_order, fitted = min(arrangements, key=lambda arrangement: _get_relative_error(arrangement.score, seconds))
    error = _get_relative_error(fitted, seconds)
    if error > (MAX_TEMPO_CHANGE if allow_tempo_change else MAX_DURATION_ERROR):
        raise InputError(
            f"the score cannot last {seconds:g} s: the nearest bar count at {score.tempo} BPM gives "
            f"{fitted.seconds:.1f} s; change seconds or bpm"
        )
    if allow_tempo_change and error > DURATION_TOLERANCE:
        fitted = fitted.with_tempo(round(fitted.tempo * fitted.seconds / seconds))

    labels = [score.sections[index].label for index in section_order]
    labeled = fitted.with_sections(dict(zip(_get_labels_by_bar(fitted), labels, strict=True)))
    if has_words(lyrics):
        lyrics = _rearrange_lyrics(lyrics, score, _Arrangement(section_order, fitted))
    elif lyrics.strip():
        lyrics = format_section_tags(section.label for section in labeled.sections)
    return labeled, lyrics


def find_vocal_sections(score: Score) -> list[int]:
    """Return the indices of the sections in which the voice has more than a pickup or a tied note."""
    vocal_bars = {score.bar_at(note.onset) for note in score.vocal}
    return [
        index
        for index, bars in enumerate(score.section_bars())
        if len(vocal_bars.intersection(bars)) >= min(2, len(bars) or 1)
    ]


def _shorten_intro_and_outro(score: Score, seconds: float) -> Score:
    """Keep only the last bars of the first and of the last section, if that section has no vocals."""
    bars_in_fraction = int(MAX_INTRO_OUTRO_FRACTION * seconds * len(score.meters) / score.seconds)
    max_bars = max(1, min(MAX_INTRO_OUTRO_BARS, bars_in_fraction))
    for index in {0, len(score.sections) - 1} - set(find_vocal_sections(score)):
        bars = score.section_bars()[index]
        if len(bars) > max_bars:
            score = _remove_bars(score, bars.start, bars[-max_bars], score.sections[index].label)
    return score


def _arrange(score: Score, seconds: float, max_shortfall: float) -> _Arrangement:
    """Select sections that last at least `seconds * (1 - max_shortfall)`, then trim any excess bars."""
    section_order = _select_sections(score, seconds * (1 - max_shortfall))
    bar_counts = [len(score.section_bars()[index]) for index in section_order]
    # Adjacent sections with equal labels would merge, so each gets a unique temporary label.
    unique_labels = {bar: f"part {bar}" for bar in accumulate(bar_counts[:-1], initial=1)}
    arranged = score.reorder(index + 1 for index in section_order).with_sections(unique_labels)
    if _get_relative_error(arranged, seconds) > DURATION_TOLERANCE:
        arranged = _trim_bars(arranged, seconds)
    return _Arrangement(section_order, arranged)


def _select_sections(score: Score, min_seconds: float) -> list[int]:
    """Return the shortest section order that lasts `min_seconds` and includes a vocal section, if there is one."""
    ends = [*(section.onset for section in score.sections[1:]), score.barlines[-1]]
    durations = [
        float(end - section.onset) * 60 / score.tempo for section, end in zip(score.sections, ends, strict=True)
    ]
    *unused, final = (index for index, duration in enumerate(durations) if duration)
    repeatable = unused if score.sections[final].label == "outro" else [final, *unused]
    repeats = cycle([index for index in repeatable if score.sections[index].label != "intro"] or [final])
    vocal_sections = set(find_vocal_sections(score))

    selected: list[int] = []
    total_seconds = durations[final]
    while total_seconds < min_seconds or (vocal_sections and vocal_sections.isdisjoint([*selected, final])):
        selected.append(unused.pop(0) if unused else next(repeats))
        total_seconds += durations[selected[-1]]
    return [*selected, final]


def _trim_bars(score: Score, seconds: float) -> Score:
    """Remove the last bars before the final section, or the first bars of the only one. Each section keeps a bar."""
    *earlier_sections, final_section = score.section_bars()
    if earlier_sections:
        bars = earlier_sections[-1]
        spans = [(bar, bars.stop) for bar in bars[1:]]
    else:
        spans = [(final_section.start, bar) for bar in final_section[1:]]

    def get_error_after_removal(span: tuple[int, int]) -> float:
        start_bar, stop_bar = span
        removed_seconds = float(score.barlines[stop_bar - 1] - score.barlines[start_bar - 1]) * 60 / score.tempo
        return abs(score.seconds - removed_seconds - seconds)

    empty_span = (1, 1)
    best_span = min([empty_span, *spans], key=get_error_after_removal)
    return score if best_span == empty_span else _remove_bars(score, *best_span, score.sections[-1].label)


def _remove_bars(score: Score, start_bar: int, stop_bar: int, next_label: str) -> Score:
    """Remove the bars in [`start_bar`, `stop_bar`). A section labeled `next_label` then starts at `stop_bar`."""
    labels = _get_labels_by_bar(score) | {start_bar: REMOVED_LABEL, stop_bar: next_label}
    return score.with_sections(labels).drop(REMOVED_LABEL)


def _rearrange_lyrics(lyrics: str, source: Score, arrangement: _Arrangement) -> str:
    """Reorder and shorten `lyrics` to match `arrangement`, if they have one section per vocal section of `source`."""
    section_texts = [section.text for section in split_sections(lyrics) if has_words(section.text)]
    vocal_sections = find_vocal_sections(source)
    section_order = arrangement.section_order
    source_note_counts = _count_vocal_notes(source)
    note_counts = _count_vocal_notes(arrangement.score)
    is_unchanged = section_order == list(range(len(source_note_counts))) and note_counts == source_note_counts
    if is_unchanged or len(section_texts) != len(vocal_sections):
        return lyrics

    texts = []
    for index, note_count in zip(section_order, note_counts, strict=True):
        if index not in vocal_sections:
            texts.append(f"[{source.sections[index].label.title()}]")
            continue
        tag, *lines = filter(str.strip, section_texts[vocal_sections.index(index)].splitlines())
        # A section loses lines in proportion to its notes, at the end where `_trim_bars` removed bars.
        line_count = max(1, round(len(lines) * note_count / source_note_counts[index]))
        retained_lines = lines[-line_count:] if len(section_order) == 1 else lines[:line_count]
        texts.append("\n".join([tag, *retained_lines]))
    return "\n\n".join(texts) + "\n"


def _count_vocal_notes(score: Score) -> list[int]:
    """Return the number of vocal notes in each section."""
    notes_per_bar = Counter(score.bar_at(note.onset) for note in score.vocal)
    return [sum(notes_per_bar[bar] for bar in bars) for bars in score.section_bars()]


def _get_labels_by_bar(score: Score) -> dict[int, str]:
    return {score.bar_at(section.onset): section.label for section in score.sections}


def _get_relative_error(score: Score, seconds: float) -> float:
    return abs(score.seconds / seconds - 1)
