import wave

import av
import numpy as np
import pytest

from yue2_base import InputError
from yue2_base.audio import read_audio, write_audio


def tones(samples, rate=48_000):
    """440 Hz on the left, and a quieter 1,000 Hz on the right."""
    time = np.arange(samples) / rate
    return np.stack([0.5 * np.sin(2 * np.pi * 440 * time), 0.25 * np.sin(2 * np.pi * 1000 * time)]).astype(np.float32)


def pitches(audio):
    return np.abs(np.fft.rfft(audio)).argmax(axis=1) * 48_000 / audio.shape[1]


def write_pcm(path, audio, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(audio), 2, rate, 0, "NONE", ""))
        file.writeframes((audio.T * 32767).astype("<i2").tobytes())
    return path


@pytest.mark.parametrize(("suffix", "error"), [(".flac", 2e-7), (".wav", 0), (".mp3", 0.003), (".FLAC", 2e-7)])
@pytest.mark.parametrize("samples", [3776, 143_936])
def test_each_writer_keeps_length_pitch_left_and_right(tmp_path, suffix, error, samples):
    audio, path = tones(samples), tmp_path / "新 folder" / f"a song{suffix}"
    write_audio(path, audio, 48_000)
    back = read_audio(path, 48_000)
    assert back.shape == audio.shape
    assert pitches(back) == pytest.approx([440, 1000], abs=48_000 / samples)
    assert np.sqrt(np.mean((back - audio) ** 2)) <= error  # A shift by one sample would give 0.02.


def test_wav_holds_left_then_right_as_floats(tmp_path):
    write_audio(tmp_path / "a.wav", tones(1000), 48_000)
    assert (tmp_path / "a.wav").read_bytes().endswith(tones(1000).T.astype("<f4").tobytes())


def test_blocks_give_the_file_that_the_whole_gives(tmp_path):
    audio = tones(100_000)
    write_audio(tmp_path / "a.wav", np.array_split(audio, 7, axis=1), 48_000)
    assert np.array_equal(read_audio(tmp_path / "a.wav", 48_000), audio)


@pytest.mark.parametrize(("suffix", "codec"), [(".m4a", "aac"), (".opus", "libopus"), (".aiff", "pcm_s16be")])
def test_other_formats_are_read(tmp_path, suffix, codec):
    path = tmp_path / f"a{suffix}"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(tones(48_000), format="fltp", layout="stereo")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert pitches(read_audio(path, 48_000)) == pytest.approx([440, 1000], abs=1)


def test_mono_at_another_rate_keeps_its_level_and_timing(tmp_path):
    audio = read_audio(write_pcm(tmp_path / "a.wav", tones(22_050, 22_050)[:1], 22_050), 48_000)
    assert audio.shape == (2, 48_000)
    assert np.abs(audio - tones(48_000)[0])[:, 500:-500].max() < 1e-3


@pytest.mark.parametrize("channels", [3, 4, 6, 8])
def test_surround_is_mixed_down_with_its_sides_kept(tmp_path, channels):
    audio = np.concatenate([tones(48_000), np.zeros((channels - 2, 48_000))])
    assert pitches(read_audio(write_pcm(tmp_path / "a.wav", audio, 48_000), 48_000)) == pytest.approx([440, 1000])


@pytest.mark.parametrize("content", [b"", b"These are lyrics.\n" * 50])
def test_a_file_that_is_not_audio_is_refused(tmp_path, content):
    (tmp_path / "a.mp3").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp3"):
        read_audio(tmp_path / "a.mp3", 48_000)


def test_surround_stays_within_full_scale(tmp_path):
    assert read_audio(write_pcm(tmp_path / "a.wav", np.full((6, 4800), 0.9), 48_000), 48_000).max() == pytest.approx(
        0.9, abs=0.01
    )


def test_tags_in_a_legacy_code_page_do_not_matter(tmp_path):
    data = write_pcm(tmp_path / "a.wav", tones(4800), 48_000).read_bytes()
    tags = b"LIST\x14\0\0\0INFOINAM\x08\0\0\0" + "Canción\0".encode("cp1252")
    (tmp_path / "a.wav").write_bytes(data[:36] + tags + data[36:])
    assert read_audio(tmp_path / "a.wav", 48_000).shape == (2, 4800)


def test_a_damaged_packet_costs_only_itself(tmp_path, caplog):
    write_audio(tmp_path / "a.mp3", tones(96_000), 48_000)
    data = (tmp_path / "a.mp3").read_bytes()
    (tmp_path / "a.mp3").write_bytes(data[:40_000] + bytes(1500) + data[41_500:])
    assert read_audio(tmp_path / "a.mp3", 48_000).shape[1] > 90_000
    assert "damaged" in caplog.text


def test_a_playlist_cannot_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio("private.wav", tones(4800), 48_000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(InputError):
        read_audio("list.wav", 48_000)


def test_samples_that_are_not_finite_are_refused(tmp_path):
    write_audio(tmp_path / "a.wav", np.full((2, 100), np.nan, np.float32), 48_000)
    with pytest.raises(InputError, match="not finite"):
        read_audio(tmp_path / "a.wav", 48_000)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def blocks():
        yield tones(100_000)
        raise KeyboardInterrupt

    (tmp_path / "a.flac").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_audio(tmp_path / "a.flac", blocks(), 48_000)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.flac": b"old"}
