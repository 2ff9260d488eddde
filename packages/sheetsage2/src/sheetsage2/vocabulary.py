"""The decoder's tokens: blocks of ids, and what each id stands for."""

from collections.abc import Iterable

from yue2_base import InputError
from yue2_score import Meter, key_on

FINGERPRINT = "5ba3325af0344c7f"  # What a checkpoint's configuration calls these lists, in this order.

# Each task that a prompt can ask for → the field of an event that answers it.
TASKS = {
    "timestamp": "timestamp",
    "downbeat_meter": "rhythm",
    "structure": "structure",
    "key": "key",
    "chord_majmin": "chord",
    "chord_full": "chord",
    "melody_vocal": "melody",
    "melody_full": "melody",
}
DEFAULT_PROMPTS = ("timestamp", "downbeat_meter", "structure", "key", "chord_full", "melody_full")
SPECIALS = ("pad", "sos", "eos", "out")
PROMPT_SLOTS = 256  # Those beyond the tasks are never used.

STEPS_PER_BEAT, MAX_SHIFT = 4, 256
METERS = tuple(Meter(numerator, 2**power) for numerator in range(1, 33) for power in range(6))
POSITIONS = 256  # Eighth notes from the barline.
STRUCTURES = (
    *("silence", "intro", "outro", "verse", "chorus", "bridge", "pre-chorus", "post-chorus", "interlude", "fade-out"),
    *("loop", "rap", "preshot", "irregular", "instrumental", "intro and verse", "pre-chorus and chorus"),
    *("verse and pre-chorus", "solo", "theme", "development", "variation", "pre-outro"),
)
# "F#:minor" → "F#m", as a score names it.
KEY_NAMES = {
    f"{key_on(tonic, minor).removesuffix('m')}:{mode}": key_on(tonic, minor)
    for mode, minor in (("major", False), ("minor", True))
    for tonic in range(12)
}
KEYS = tuple(KEY_NAMES)

NO_CHORD = "N"
ROOTS = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")
QUALITIES = (
    *("maj", "min", "dim", "aug", "maj7", "min7", "7", "hdim7", "dim7", "minmaj7"),
    *("sus2", "sus4", "sus4(b7)", "maj6", "min6"),
)
INVERSIONS = {
    "maj": ("/2", "/3", "/5"),
    "min": ("/2", "/b3", "/5"),
    "maj7": ("/3", "/5", "/7"),
    "min7": ("/b3", "/5", "/b7"),
    "7": ("/3", "/5", "/b7"),
}
TRIADS = (NO_CHORD, *(f"{root}:{quality}" for quality in ("maj", "min") for root in ROOTS))
CHORDS = (
    NO_CHORD,
    *(f"{root}:{kind}{bass}" for kind in QUALITIES for root in ROOTS for bass in (*INVERSIONS.get(kind, ()), "")),
)

PITCHES, VOCAL, INSTRUMENTAL = 128, 0, 1  # Each of the two tracks has all MIDI pitches.
DURATIONS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


class Vocabulary:
    """Each block is a range of ids. There is a time token for each tick of the window, so later ids depend on it."""

    pad, sos, eos, out = range(len(SPECIALS))

    def __init__(self, window_seconds: float = 300.0, time_hz: int = 100) -> None:
        self.window_seconds, self.time_hz = window_seconds, time_hz
        self.size = len(SPECIALS)
        self.task = self._block(PROMPT_SLOTS)[: len(TASKS)]
        self.shift = self._block(MAX_SHIFT + 1)
        self.time = self._block(round(window_seconds * time_hz))
        self.meter = self._block(len(METERS))
        self.position = self._block(POSITIONS)
        self.structure = self._block(len(STRUCTURES))
        self.key = self._block(len(KEYS))
        self.triad = self._block(len(TRIADS))
        self.chord = self._block(len(CHORDS))
        self.pitch = self._block(2 * PITCHES)
        self.duration = self._block(len(DURATIONS))
        self._fields = {
            "timestamp": self.time,
            "rhythm": range(self.meter.start, self.position.stop),
            "structure": self.structure,
            "key": self.key,
            "chord": range(self.triad.start, self.chord.stop),
            "melody": range(self.pitch.start, self.duration.stop),
        }

    def _block(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def prompt(self, tasks: Iterable[str]) -> list[int]:
        """The tokens that ask for these tasks."""
        asked = [tasks] if isinstance(tasks, str) else list(tasks)
        for task in asked:
            if task not in TASKS:
                raise InputError(f"{task!r} is not a prompt; choose from {', '.join(TASKS)}")
            if rivals := [other for other in asked if other != task and TASKS.get(other) == TASKS[task]]:
                raise InputError(f"the prompts {task} and {rivals[0]} exclude each other; choose one")
        if "timestamp" not in asked:
            raise InputError("the prompts must include timestamp, which places the music in time")
        return [self.sos, *(token for token, task in zip(self.task, TASKS, strict=True) if task in asked), self.out]

    def field(self, token: int) -> str | None:
        """The field of an event to which a token belongs, if any."""
        return next((field for field, block in self._fields.items() if token in block), None)

    def name(self, token: int) -> str:
        if token < self.task.stop:
            return f"<|{(*SPECIALS, *TASKS)[token]}|>"
        if token in self.time:
            return f"<time_{self.time.index(token) / self.time_hz:.2f}s>"
        if token in self.pitch:
            track, pitch = divmod(self.pitch.index(token), PITCHES)
            return f"<pitch_{pitch}_track_{track}>"
        for kind, block, labels in (
            ("subbeat_shift", self.shift, range(MAX_SHIFT + 1)),
            ("meter", self.meter, METERS),
            ("eighth_pos", self.position, range(POSITIONS)),
            ("structure", self.structure, STRUCTURES),
            ("key", self.key, KEYS),
            ("chord_majmin", self.triad, TRIADS),
            ("chord_full", self.chord, CHORDS),
            ("duration", self.duration, range(len(DURATIONS))),
        ):
            if token in block:
                return f"<{kind}_{labels[block.index(token)]}>"
        return f"<|reserved_{token}|>"
