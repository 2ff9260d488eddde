"""Reading ABC text as people paste it, and telling the native dialect from ordinary ABC."""

import re
from dataclasses import replace
from itertools import pairwise

from yue2_score.abc import tune as abc_tune
from yue2_score.choice import choose
from yue2_score.errors import MAX_BYTES, ScoreError
from yue2_score.native import reader as native_reader
from yue2_score.normal_form import LOOK_ALIKES
from yue2_score.score import Score

NATIVE_VOICE = re.compile(
    r'^ *V: *(?:Vocal .*name="Vocal Melody"|Ins .*name="Ins Melody"|Vocal *\n.*\n *V: *Ins$)', re.M
)
FIELD_OR_CHORD = re.compile(r'^ *(?:%|[XTMLQKV]:).*|"[^"\n]*"?|\[(?:K:[^\]\n]*\]?|K?$)', re.MULTILINE)
ORDINARY_SIGN = re.compile(r"^ *[wWP]:|[(){!~<>&/\[]|:\||\|[:|\]]", re.MULTILINE)
# Signs that change no note: the bar that ends a piece or a part, slurs, decorations, and a comment after the music.
HARMLESS = re.compile(
    r'(^ *(?:%|[A-Za-z]:).*|"[^"\n]*")|(?<=\|)[|\]]+|\((?!\d)|\)|!(?:[mpf]{1,4}|fermata|trill|accent)!|~| *%.*', re.M
)
PROSE = re.compile(r"[h-y]{2}|[H-Y][a-y]")


def read(text: str, tune: int | str | None, melody: int | str | None) -> Score:
    if len(text) > MAX_BYTES:
        raise ScoreError(f"the text is too long: the limit is {MAX_BYTES >> 20} MiB")
    typed = re.sub("\r\n?", "\n", text)
    plain = _unfenced(typed.translate(LOOK_ALIKES))
    if not plain.strip():
        raise ScoreError("the score is empty")
    report = [] if plain == typed else ["code fences or typographic characters were removed"]
    lines = _chosen_tune(plain, tune, report)
    plain = "\n" * (lines[0][0] - 1) + "\n".join(line for _, line in lines)
    as_native = melody is None and bool(NATIVE_VOICE.search(plain))
    bare = HARMLESS.sub(r"\1", plain)
    if as_native and not ORDINARY_SIGN.search(FIELD_OR_CHORD.sub(" ", bare)):
        score = native_reader.read(bare)
        report += ["double bars, slurs, decorations or comments were removed"] * (bare != plain)
        return replace(score, report=[*report, *score.report]) if report else score
    return abc_tune.read(lines, melody, ["converted from ordinary ABC", *report], strict=as_native)


def _unfenced(text: str) -> str:
    """What lies inside code fences, if there are any, on its own line numbers."""
    blocks = re.split(r"(?:```|^[ \t]*~~~)[\w ]*$", text, flags=re.MULTILINE)
    if len(blocks) == 1:
        return text
    is_music = [re.search("^ *K:", block, re.MULTILINE) or (at % 2 and "|" in block) for at, block in enumerate(blocks)]
    return "".join(block if keep else "\n" * block.count("\n") for block, keep in zip(blocks, is_music, strict=True))


def _chosen_tune(text: str, tune: int | str | None, report: list[str]) -> list[tuple[int, str]]:
    """The numbered lines of one tune, after those fields at the top of the file that hold for all of them."""
    lines = list(enumerate(text.split("\n"), 1))
    starts = [index for index, (_, line) in enumerate(lines) if re.match(r"\s*X:(?![|:])", line)] or [0]
    tunes = [lines[start:stop] for start, stop in pairwise([*starts, len(lines)])]
    titles = [
        next((line.strip()[2:].strip() for _, line in each if line.strip().startswith("T:")), "") for each in tunes
    ]
    index = 0 if tune is None else choose(tune, titles, "tune")
    if len(tunes) > 1:
        report.append(f"tune {index + 1} of {len(tunes):,} was read: {titles[index]!r}")
    elif any(line.strip() for _, line in lines[: starts[0]]) and NATIVE_VOICE.search(text):
        report.append("the text before X: was left out")
    chosen = tunes[index]
    shared = [(number, line) for number, line in lines[: starts[0]] if line[:2] in ("M:", "L:")]
    # After the last barline, the tune may be followed by remarks.
    last_music = max((at for at, (_, line) in enumerate(chosen) if "|" in line.partition("%")[0]), default=len(chosen))
    for at, (number, line) in enumerate(chosen[last_music + 1 :], last_music + 1):
        if not re.match(r"\s*[A-Za-z+]:", line) and PROSE.search(re.sub(r"![^! ]*!", "", FIELD_OR_CHORD.sub("", line))):
            report.append(f"the text from line {number} on was left out")
            chosen = [*chosen[:at], (number, "")]
            break
    return chosen if NATIVE_VOICE.search("\n".join(line for _, line in chosen)) else shared + chosen
