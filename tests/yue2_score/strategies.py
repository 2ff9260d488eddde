"""Any valid score, for property tests."""

from fractions import Fraction
from itertools import accumulate, pairwise

from hypothesis import strategies as st

from yue2_score import Chord, Key, Meter, Note, Score, Section
from yue2_score.chords import QUALITIES
from yue2_score.pitch import SHARPS

METERS = [Meter(*pair) for pair in [(4, 4), (3, 4), (2, 4), (6, 8), (1, 8), (5, 8), (9, 8), (2, 2), (7, 4)]]
LABELS = ["intro", "verse", "chorus", "pre-chorus", "intro and verse", "副歌 <2> & more", "Bob’s ```"]

names = st.builds(str.__add__, st.sampled_from("CDEFGAB"), st.sampled_from(["", "", "#", "b", "##", "bb"]))
symbols = st.builds("{}{}{}".format, names, st.sampled_from(list(QUALITIES)), st.just("") | names.map("/{}".format))


@st.composite
def scores(draw, max_bars=10):
    runs = draw(st.lists(st.tuples(st.sampled_from(METERS), st.integers(1, 6)), min_size=1, max_size=3))
    meters = [meter for meter, times in runs for _ in range(times)][:max_bars]
    barlines = list(accumulate((meter.quarters for meter in meters), initial=Fraction(0)))
    unit = draw(st.sampled_from([16, 32, 32, 64]))
    times = st.integers(0, int(barlines[-1] * unit / 4)).map(lambda step: Fraction(4 * step, unit))
    times |= st.sampled_from(barlines)

    def spans(kind, values, most):
        cuts = sorted(draw(st.sets(times, max_size=most)))
        events = [(start, end - start, draw(st.none() | values | values)) for start, end in pairwise(cuts)]
        return [kind(*event) for event in events if event[2] is not None]

    pitches = st.integers(59, 67) | st.integers(21, 108)
    keys = st.sampled_from(list(SHARPS))
    return Score(
        tempo=draw(st.integers(30, 300)),
        meters=meters,
        keys=[Key(Fraction(0), draw(keys)), *draw(st.lists(st.builds(Key, times, keys), max_size=2))],
        vocal=spans(Note, pitches, 25),
        instrumental=spans(Note, pitches, 12),
        chords=spans(Chord, symbols | st.just("C"), 10),
        sections=draw(
            st.lists(st.builds(Section, st.sampled_from(barlines[:-1]), st.sampled_from(LABELS)), max_size=4)
        ),
        unit=unit,
    )
