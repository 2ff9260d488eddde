"""The notes of a recording's leading line, by SwiftF0: a check on the melody that needs none of YuE2's weights.

It cannot tell a voice from an instrument, so a solo between the verses counts as sung.
"""

from dataclasses import replace
from pathlib import Path

import mir_eval
import numpy as np
from scipy import signal
from swift_f0 import FRAME_PERIOD, SAMPLE_RATE, PitchResult, SwiftF0, segment_notes

from yue2_base.audio import Audio
from yue2_eval.heard import Floats, Heard, Tone
from yue2_eval.songs import read_whole

HOP = round(FRAME_PERIOD * SAMPLE_RATE)
BASS_HZ = 200
HARMONICS = np.arange(1, 5)
DIP_GAIN = 2  # Deepens the brief dip before a repeated note, so that the segmentation parts the two.
LOUD_SHARE = 0.8  # The quantile that stands for a note's level, and for the lead's.
# In the lead's rests the tracker follows the accompaniment, which is far softer, or both softer and lower.
FAR_SOFTER_DB, SOFTER_DB, LOWER_SEMITONES = 15, 6, 9


class PitchTracker:
    def __init__(self) -> None:
        self.detector = SwiftF0(spin=False)

    def __call__(self, path: Path) -> Heard:
        audio = read_whole(path, SAMPLE_RATE)
        audio, lead = _filtered(np.pad(audio, (0, max(4 * HOP - len(audio), 0))))
        track = self.detector.detect(lead / (2 * abs(lead).max() or 1), SAMPLE_RATE)  # It expects a usual level.
        decibels = _level(audio, track)
        if not (notes := segment_notes(replace(track, loudness_db=DIP_GAIN * decibels))):
            return Heard(notes=())
        frames = (slice(round(note.start / FRAME_PERIOD), round(note.end / FRAME_PERIOD)) for note in notes)
        levels = np.array([np.quantile(decibels[each], LOUD_SHARE) for each in frames])
        pitches = mir_eval.util.hz_to_midi(np.array([note.pitch_hz for note in notes]))
        softer = np.quantile(levels, LOUD_SHARE) - levels
        lower = np.median(pitches[softer <= 0]) - pitches
        is_lead = (softer < FAR_SOFTER_DB) & ((softer < SOFTER_DB) | (lower < LOWER_SEMITONES))
        return Heard(notes=[Tone(notes[at].start, notes[at].end, round(pitches[at])) for at in np.flatnonzero(is_lead)])


def _filtered(audio: Audio) -> tuple[Audio, Audio]:
    """The audio with its bass turned down; and that with each partial weighted by its share of the frame's strongest.

    The tracker expects one voice, and would otherwise often take a chord's root for the pitch.
    """
    window = {"fs": SAMPLE_RATE, "nperseg": 4 * HOP, "noverlap": 3 * HOP}
    hertz, _, spectrum = signal.stft(audio, **window)
    spectrum *= (hertz**2 / (hertz**2 + BASS_HZ**2))[:, None]
    weights = abs(spectrum) / (abs(spectrum).max(axis=0) + 1e-9)
    return signal.istft(spectrum, **window)[1], signal.istft(spectrum * weights, **window)[1][: len(audio)]


def _level(audio: Audio, track: PitchResult) -> Floats:
    """Each frame's decibels in the harmonics of its own pitch, where other instruments cannot fill a dip."""
    hertz, _, spectrum = signal.stft(audio, SAMPLE_RATE, nperseg=2 * HOP, noverlap=HOP, nfft=4 * HOP)
    bins = np.minimum(np.round(track.pitch_hz[:, None] * HARMONICS / hertz[1]).astype(int), len(hertz) - 1)
    power = abs(spectrum[bins, np.arange(len(bins))[:, None]].astype(complex)) ** 2
    return 10 * np.log10(power.sum(axis=1) + 1e-14)
