"""Q3O (A.1): how well a song follows its request, from 0 to 5. The questions are ours, not the paper's."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from yue2_base import InputError
from yue2_eval.judges.judge import Judge

if TYPE_CHECKING:
    from yue2_base.audio import Audio
    from yue2_eval.heard import Transcriber
    from yue2_eval.songs import Song

DIMENSIONS = {
    "vocal_timbre": "the sound and character of the voice",
    "vocal_setup": "who sings (one singer, a duet or a group; their gender; or nobody)",
    "genre": "the genre",
    "mood": "the mood",
    "instrumentation": "the instruments and the production",
    "tempo": "the tempo",
    "key": "the musical key",
}
REQUEST = "Someone asked for a song in these words:\n<request>\n{style}\n</request>\n"
WEIGH = (
    REQUEST + "How much does this request care about {aspect}? "
    "Reply with one digit: 0 if it says nothing about that, 1 for a passing hint, up to 5 for a central demand."
)
SCORE = (
    REQUEST + "Listen to the recording and consider only {aspect}. How well does it give what was asked for? "
    "Reply with one digit, from 0 if it clearly does not to 5 if it fully does."
)
KEY = re.compile(
    r"(?P<before>[升降])?(?<![A-Za-z])(?!a (?i:major|minor) \w)(?P<letter>[A-Ga-g])"  # Not the article.
    r"(?i:[ -]?(?P<after>[#♯b♭]|sharp|flat))?[ -]?(?P<mode>(?i:maj(or)?|min(or)?)(?![A-Za-z0-9])|[大小]调)"
)
SHARPS, FLATS = ("#", "♯", "sharp", "升"), ("b", "♭", "flat", "降")
TONICS = ("C", "Db", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")


class Q3O(Judge):
    name, extra, rate = "q3o", "q3o", 16_000
    modules, default_model = ("transformers",), "Qwen/Qwen3-Omni-30B-A3B-Instruct"
    fields = ("style",)

    def __init__(self, model: str, device: str, transcriber: Transcriber) -> None:
        from yue2_eval.judges.thinker import Thinker

        self.thinker, self.transcriber = Thinker(model, device), transcriber
        self._weights: dict[str, dict[str, int]] = {}

    def __call__(self, audio: Audio, song: Song) -> dict[str, Any]:
        """Equation 9, with the score of each dimension that the request specifies."""
        if not (style := song.style.strip()):
            raise InputError("it has no style")
        if not (weights := self.weights(style)):
            raise InputError("its style asks for none of the things that Q3O judges")
        scores = {"key": self._key_score(song)} if "key" in weights else {}
        asked = [name for name in weights if name != "key"]
        questions = [SCORE.format(style=style, aspect=DIMENSIONS[name]) for name in asked]
        scores |= zip(asked, self.thinker.ratings(questions, audio), strict=True)
        return {
            "q3o": sum(weights[name] * scores[name] for name in weights) / sum(weights.values()),
            **{f"q3o_{name}": scores[name] for name in weights},
            "q3o_weights": ", ".join(f"{name} {weight}" for name, weight in weights.items()),
        }

    def weights(self, style: str) -> dict[str, int]:
        """The positive weights. They come from the text alone, so every song for a request gets the same."""
        if style not in self._weights:
            asked = [name for name in DIMENSIONS if name != "key" or requested_key(style)]
            ratings = self.thinker.ratings([WEIGH.format(style=style, aspect=DIMENSIONS[name]) for name in asked])
            self._weights[style] = {name: weight for name, weight in zip(asked, ratings, strict=True) if weight}
        return self._weights[style]

    def _key_score(self, song: Song) -> float:
        from mir_eval.key import weighted_score

        assert song.audio
        heard = self.transcriber(song.audio)
        if heard.keys is None:
            raise InputError("its style asks for a key, which this transcriber does not report")
        found = requested_key(heard.key or "")
        return 5 * weighted_score(requested_key(song.style), found) if found else 0.0


def requested_key(text: str) -> str | None:
    """The first key that a text names, such as "B-flat major" or "升F小调", in mir_eval's spelling."""
    if not (key := KEY.search(text)):
        return None
    accidental = (key["before"] or key["after"] or "").lower()
    tonic = TONICS.index(key["letter"].upper()) + (accidental in SHARPS) - (accidental in FLATS)
    return f"{TONICS[tonic % 12]} {'minor' if key['mode'].lower().startswith(('min', '小')) else 'major'}"
