"""Audio files, through av. Audio in memory is float32 (channels, samples) with full scale at ±1."""

import logging
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from yue2_base import InputError
from yue2_base.files import whole_path

Audio = NDArray[np.float32]

# Suffix → codec, sample format. FLAC keeps 24 of the 32 bits.
WRITERS = {".flac": ("flac", "s32"), ".wav": ("pcm_f32le", "flt"), ".mp3": ("libmp3lame", "fltp")}
PLAYLISTS = ("concat", "dash", "hls", "imf")  # Formats that would have us read other files.
LOST_SECONDS = 0.05, 600  # Less is the jitter of timestamps, and more the seam of two recordings.
BLOCK_SAMPLES = 2**16
# FFmpeg's default filter aliases at −60 dB, and this at −103. Its default mixdown of surround exceeds full scale.
RESAMPLING = {"filter_size": "128", "rematrix_maxval": "1"}
# Older av refuses tags that are not UTF-8 without this option, and newer av refuses the option.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

logger = logging.getLogger(__name__)


class _Run(NamedTuple):
    """Consecutive frames of one format."""

    frames: Iterator[av.AudioFrame]
    channels: int
    rate: int


def read_audio(path: str | Path, sample_rate: int) -> Audio:
    """Any common audio or video file as stereo (2, samples) at `sample_rate`."""
    return np.concatenate(list(read_blocks(path, sample_rate)), axis=1)


def read_blocks(path: str | Path, sample_rate: int) -> Iterator[Audio]:
    """As `read_audio`, in consecutive blocks, for files of any length."""
    return _read(Path(path), lambda run: _stereo(run, sample_rate))


def read_mono(file: Path | BytesIO, sample_rate: int) -> Iterator[Audio]:
    """The mean of a file's channels, in consecutive (samples,) blocks at `sample_rate`."""
    return _read(file, lambda run: resample_mono(_channel_means(run), run.rate, sample_rate))


def resample_mono(blocks: Iterable[Audio], rate: int, new_rate: int) -> Iterator[Audio]:
    """Consecutive (samples,) blocks at another rate."""

    def frame(block: Audio) -> av.AudioFrame:
        made = av.AudioFrame.from_ndarray(block[None], format="fltp", layout="mono")
        made.sample_rate = rate
        return made

    resampler = av.AudioResampler("fltp", "mono", new_rate, BLOCK_SAMPLES, options=RESAMPLING)
    return (block.to_ndarray()[0] for block in _through(resampler, map(frame, blocks)))


def _read(file: Path | BytesIO, convert: Callable[[_Run], Iterator[Audio]]) -> Iterator[Audio]:
    name, source = (file, _address(file)) if isinstance(file, Path) else ("the audio", file)
    samples = 0
    try:
        with av.open(source, "r", options={"protocol_whitelist": "file"}, **ANY_TAGS) as container:
            if container.format.name in PLAYLISTS:
                raise InputError(f"{name} is a playlist; give the audio file itself")
            if not container.streams.audio:
                raise InputError(f"{name} has no sound")
            # Joined recordings change format midway, and a resampler takes only one.
            runs = groupby(_frames(container, name), lambda f: (f.layout.nb_channels, f.sample_rate, f.format.name))
            for (channels, rate, _), frames in runs:
                for block in convert(_Run(frames, channels, rate)):
                    if not np.isfinite(block).all():
                        raise InputError(f"{name} holds samples that are not finite numbers")
                    samples += block.shape[-1]
                    yield block
    except av.FFmpegError as error:
        raise InputError(f"cannot read {name} as audio: {error.strerror}") from None
    if not samples:
        raise InputError(f"{name} has no sound")


def _frames(container: av.container.InputContainer, name: object) -> Iterator[av.AudioFrame]:
    """What a damaged file has lost becomes silence, where timestamps tell, so that later sounds keep their times."""
    due, is_damaged = None, False  # The timestamp that the next frame should have.
    for frame in _decoded(container):
        if frame is None:
            is_damaged = True
            continue
        gap = 0.0 if due is None or frame.time is None else frame.time - due
        if LOST_SECONDS[0] < gap < LOST_SECONDS[1]:
            is_damaged = True
            yield _silence(frame, gap)
        if due is None or abs(gap) > LOST_SECONDS[0]:
            due = frame.time
        due = None if due is None else due + frame.samples / frame.sample_rate
        yield frame
    if is_damaged:
        logger.warning(f"warning: {name} is damaged or has gaps; some of its sound is missing")


def _decoded(container: av.container.InputContainer) -> Iterator[av.AudioFrame | None]:
    """None stands for damage. A file that breaks off gives what came before."""
    has_begun = False
    try:
        for packet in container.demux(container.streams.audio[0]):
            try:
                for frame in packet.decode():
                    has_begun = True
                    yield frame
            except av.InvalidDataError:
                yield None
    except av.FFmpegError:
        if not has_begun:
            raise
        yield None


def _silence(like: av.AudioFrame, seconds: float) -> av.AudioFrame:
    frame = av.AudioFrame(like.format.name, like.layout, round(seconds * like.sample_rate))
    frame.sample_rate = like.sample_rate
    for plane in frame.planes:
        plane.update(bytes(plane.buffer_size))
    return frame


def _stereo(run: _Run, sample_rate: int) -> Iterator[Audio]:
    layout = "mono" if run.channels == 1 else "stereo"  # FFmpeg would spread mono over two channels 3 dB lower.
    resampler = av.AudioResampler("fltp", layout, sample_rate, BLOCK_SAMPLES, options=RESAMPLING)
    for block in _through(resampler, run.frames):
        yield np.broadcast_to(block.to_ndarray(), (2, block.samples)).astype(np.float32)


def _channel_means(run: _Run) -> Iterator[Audio]:
    """FFmpeg's own mixdown weighs the channels by their places."""
    for block in _through(av.AudioResampler("flt", frame_size=BLOCK_SAMPLES), run.frames):
        yield block.to_ndarray().reshape(-1, run.channels).T.astype(np.float32, order="C").mean(0)


def _through(resampler: av.AudioResampler, frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    for frame in chain(frames, [None]):
        yield from resampler.resample(frame)


def check_audio_name(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"cannot write audio to {path}: the name must end in {', '.join(WRITERS)}")


def write_audio(
    path: str | Path, audio: Audio | Iterable[Audio], sample_rate: int, mp3_bit_rate: int = 320_000
) -> None:
    """Write stereo (2, samples), whole or in blocks, as 24-bit FLAC, float32 WAV or MP3."""
    path = Path(path)
    check_audio_name(path)
    suffix = path.suffix.lower()
    codec, sample_format = WRITERS[suffix]
    options = {"rf64": "auto"} if suffix == ".wav" else {}  # Plain WAV ends at 4 GiB.
    with whole_path(path) as partial, av.open(_address(partial), "w", suffix[1:], options) as container:
        # An average rate: at a high constant one, the encoder of av 19.2 overflows its buffer as it ends.
        settings = {"b": str(mp3_bit_rate), "abr": "1"} if suffix == ".mp3" else {}
        stream = container.add_stream(codec, sample_rate, settings, layout="stereo", format=sample_format)
        assert isinstance(stream, av.AudioStream)
        written = 0
        for block in [audio] if isinstance(audio, np.ndarray) else audio:
            for start in range(0, block.shape[1], BLOCK_SAMPLES):
                samples = np.ascontiguousarray(block[:, start : start + BLOCK_SAMPLES], dtype=np.float32)
                frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
                frame.sample_rate, frame.pts = sample_rate, written
                written += frame.samples
                container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _address(path: Path) -> str:
    """FFmpeg would take a name such as "take:2.wav" for a URL."""
    return f"file:{path.absolute()}"
