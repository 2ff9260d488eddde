import io
import json
import subprocess
import sys
import wave

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mert2 import MERT2, MERT2Config, Recording
from mert2.folders import FolderRun
from tests.support import assert_refused, assert_within, read_json, run
from yue2_base import InputError
from yue2_base.commands import Loading


@pytest.fixture(scope="module")
def model(mert2_dir):
    return MERT2.from_pretrained(mert2_dir, progress=False)


def noise(channels, samples, seed=0):
    return np.random.default_rng(seed).integers(-8000, 8000, (channels, samples)) / 32768


def write_wav(path, audio, rate=24_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(audio), 2, rate, 0, "NONE", ""))
        file.writeframes((audio.T * 32768).astype("<i2").tobytes())
    return path


def heard(source, rate=None, **options):
    with Recording(source, MERT2Config(), rate, **options) as recording:
        return recording.read(0, recording.samples)


@pytest.mark.parametrize(("channels", "rate"), [(1, 24_000), (2, 44_100), (3, 8000), (6, 48_000), (11, 96_000)])
def test_a_file_its_bytes_a_stream_and_its_array_are_heard_alike(tmp_path, channels, rate):
    audio = noise(channels, 3 * rate)
    path = write_wav(tmp_path / "a.wav", audio, rate)
    expected = heard(audio.mean(0), rate)
    assert len(expected) == 72_000
    assert_within(heard(torch.tensor(audio), rate), expected, 1e-6)
    for source in (path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert torch.equal(heard(source), heard(audio, rate))


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".flac", "flac"), (".mp3", "libmp3lame"), (".ogg", "libopus"), (".opus", "libopus"), (".m4a", "aac")],
)
def test_each_format_keeps_pitch_and_level(tmp_path, suffix, codec):
    tone = np.sin(2 * np.pi * 440 * np.arange(96_000) / 48_000).astype(np.float32)
    with av.open(str(tmp_path / f"a{suffix}"), "w") as container:
        stream = container.add_stream(codec, rate=48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([0.6 * tone, 0.2 * tone]), format="fltp", layout="stereo")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    spectrum = torch.fft.rfft(heard(tmp_path / f"a{suffix}")[12_000:36_000]).abs() / 12_000
    assert (spectrum.argmax(), spectrum.max()) == (440, pytest.approx(0.4, rel=0.05))


@pytest.mark.parametrize(("suffix", "codec"), [(".opus", "libopus"), (".webm", "libopus"), (".flac", "flac")])
def test_damage_is_announced_and_shifts_nothing_after_it(tmp_path, caplog, suffix, codec):
    path = tmp_path / f"a{suffix}"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(noise(1, 960_000).astype(np.float32), format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    whole, data = heard(path), path.read_bytes()
    assert not caplog.text
    path.write_bytes(data[: len(data) // 3] + bytes(4000) + data[len(data) // 3 + 4000 :])
    assert len(heard(path)) == pytest.approx(len(whole), abs=50)
    assert "damaged" in caplog.text


def test_a_long_recording_is_read_back_in_any_piece_and_cropped_on_request(monkeypatch):
    monkeypatch.setattr("mert2.recording.IN_MEMORY_BYTES", 1000)
    audio = torch.tensor(noise(1, 50_000)[0]).float()
    with Recording(audio, MERT2Config(), 24_000, max_seconds=2) as recording:
        assert torch.equal(recording.read(47_000, 2000), torch.cat([audio[47_000:48_000], torch.zeros(1000)]))


@pytest.mark.parametrize(
    ("source", "rate", "cause"),
    [
        (np.zeros(5000), None, "sampling_rate"),
        (np.zeros(5000, np.int16), 24_000, "floats"),
        (np.zeros((5000, 2)), 24_000, r"\(channels, samples\)"),
        (np.zeros(0), 44_100, "too short"),
        (np.zeros(1500), 48_000, "too short"),
        (np.full(5000, np.inf), 24_000, "finite"),
        (b"", None, "cannot read"),
        ("no such file.wav", None, "no such file.wav"),
    ],
)
def test_bad_audio_is_refused_with_the_cause(model, source, rate, cause):
    with pytest.raises(InputError, match=cause):
        model.embed(source, rate)


@pytest.mark.parametrize("layers", [4, -1, [], "last", [1.5]])
def test_a_layer_that_does_not_exist_is_refused(model, layers):
    with pytest.raises(InputError, match="from 0 to 3"):
        model.embed(np.zeros(5000), 24_000, layers=layers)


def test_a_long_recording_is_encoded_in_equal_pieces_and_pooled_over_all(model):
    audio = torch.tensor(noise(1, 7 * 24_000 + 500)[0]).float()
    pieces = audio.tensor_split([58 * 960, 116 * 960])
    expected = torch.cat([model(piece[None]).last_hidden_state[0] for piece in pieces])
    assert_within(model.embed(audio, 24_000, window_seconds=3)[3], expected, 1e-4)
    pooled = model.embed(audio, 24_000, window_seconds=3, pool=True, layers="all")
    assert list(pooled) == [1, 2, 3]
    assert_within(pooled[3], expected.mean(0), 1e-4)


def test_many_recordings_come_in_order_as_they_would_alone_and_a_bad_one_stops_none(model):
    recordings = [noise(2, samples, samples) for samples in (30_000, 10, 2000, 1_200_000, 50_000, 20)]
    results = list(model.embed_many(recordings, 24_000, layers=[0, 2]))
    assert [isinstance(result, InputError) for result in results] == [False, True, False, False, False, True]
    for index in (0, 2, 3, 4):
        torch.testing.assert_close(
            results[index], model.embed(recordings[index], 24_000, layers=[0, 2]), atol=1e-4, rtol=0
        )


def test_arrays_at_the_models_rate_need_no_av(mert2_dir):
    script = "import sys, numpy, mert2; sys.modules['av'] = None; "
    script += "print(*mert2.MERT2.from_pretrained(sys.argv[1]).embed(numpy.zeros(9600), 24000)[3].shape)"
    assert subprocess.check_output([sys.executable, "-c", script, mert2_dir], text=True).split() == ["10", "32"]


def test_the_command_does_a_folder_goes_on_past_a_bad_file_and_skips_only_what_is_done(model, mert2_dir, tmp_path):
    def embed(*flags):
        result = run("mert2", "embed", "in", "--model", mert2_dir, "--layers", "1,2", *flags, cwd=tmp_path)
        return result, [row["status"] for row in json.loads(result.stdout)["results"]]

    first = write_wav(tmp_path / "in/album/歌 1.5.WAV", noise(2, 30_000))
    (tmp_path / "in/broken.mp3").write_text("not audio")
    (tmp_path / "in/notes.txt").write_text("not a recording")
    write_wav(tmp_path / "in/c.wav", noise(1, 9000))
    result, statuses = embed()
    assert (result.returncode, statuses) == (1, ["complete", "failed", "complete"])
    assert "broken.mp3" in result.stderr
    assert_within(
        load_file(tmp_path / "features/album/歌 1.5.safetensors")["layer_2"], model.embed(first, layers=2)[2], 1e-4
    )
    write_wav(tmp_path / "in/broken.mp3", noise(1, 9000))
    write_wav(tmp_path / "in/c.wav", noise(1, 9000, seed=1))
    result, statuses = embed()
    assert statuses == ["skipped", "complete", "failed"]
    assert "--overwrite" in result.stderr
    assert embed("--overwrite", "--pool")[0].returncode == 0
    assert load_file(tmp_path / "features/c.safetensors")["layer_1"].shape == (32,)


def test_a_video_without_sound_is_refused_before_any_model_is_fetched(tmp_path):
    with av.open(str(tmp_path / "film.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    assert_refused(run("mert2", "embed", "film.mp4", cwd=tmp_path), "film.mp4 has no sound")


def test_a_name_that_starts_with_a_tilde_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(write_wav(tmp_path / "~take 2.wav", noise(1, 2000)).parent)
    assert len(heard("~take 2.wav")) == 2000


def test_a_result_that_another_command_has_written_meanwhile_is_not_replaced(tmp_path):
    write_wav(tmp_path / "in/a.wav", noise(1, 10))
    run = FolderRun([tmp_path / "in"], tmp_path / "out", ".json", Loading())
    (item,) = run.pending({"layers": [1]}, read_json, overwrite=False)
    item.target.write_text(json.dumps(item.origin | {"layers": [2]}))
    assert not run.is_due(item)
    assert "--overwrite" in run.rows[item.source]["reason"]


def test_torchruns_ranks_share_the_recordings_and_a_bad_one_stops_no_rank(tmp_path, monkeypatch):
    shares, files = [], [write_wav(tmp_path / f"in/{name}.wav", noise(1, 10)) for name in "abc"]
    for rank in "01":
        for name, value in {"TORCHELASTIC_RUN_ID": "test", "RANK": rank, "WORLD_SIZE": "2"}.items():
            monkeypatch.setenv(name, value)
        run = FolderRun([tmp_path / "in"], tmp_path / "out", "", Loading())
        shares.append(list(run.targets))
        for source in run.targets:
            run.fail(source, InputError("too short"))
        run.finish()
    assert shares == [files[::2], files[1:2]]


def test_no_two_recordings_share_a_result(tmp_path):
    for name in (
        "a/x.wav",
        "a/X.mp3",
        "a/y.wav",
        "a/y/z.wav",
        "a/._x.wav",
        "a/Y.wav",
        "a/y/score.flac",
        "a/y/result.json",
        "b/x.wav",
    ):
        write_wav(tmp_path / name, noise(1, 10))
    targets = FolderRun([tmp_path / "a", tmp_path / "b"], tmp_path / "out", "", Loading()).targets.values()
    names = {target.relative_to(tmp_path / "out").as_posix() for target in targets}
    assert names == {"a/x-wav", "a/X-mp3", "a/Y-wav", "a/y-wav-2", "a/y/z", "b/x"}
    with pytest.raises(InputError, match="the same name"):
        FolderRun([tmp_path / "a/x.wav", tmp_path / "b/x.wav"], tmp_path / "out", "", Loading())
