import json
import os
import random
import shutil
import time
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mert2 import MERT2, MERT2Config, SemanticTokenizer, TokenizerConfig
from mert2.probes import cache as caching
from mert2.probes.data import read_clips, with_splits
from mert2.probes.fitting import Example, Probe
from mert2.probes.labels import KEYS, TONICS, read_beats, read_key, read_tags
from mert2.probes.study import probe
from mert2.probes.tasks import Beats, Key, Tags, Values
from tests.manual import command
from tests.support import assert_refused, assert_within, run
from yue2_base import InputError
from yue2_base.tables import Row, write_csv

RATE = 24_000
slow = pytest.mark.slow


def write(path, audio):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((audio * 32767).astype("<i2").tobytes())


def tone(hertz, seconds=0.4):
    return np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE)


def rows_of(*cells):
    return [Row(each, "a row") for each in cells]


@pytest.fixture(scope="module")
def chords(tmp_path_factory):
    """Triads over noise, some with a hum or a whistle. Returns their folder and each one's labels."""
    folder, rng, rows = tmp_path_factory.mktemp("chords"), np.random.default_rng(0), []
    for index in range(240):
        tonic, minor, (hum, whistle) = (0, 2, 4, 6)[index % 4], index // 4 % 2, rng.integers(2, size=2)
        hiss, level = rng.uniform(-55, -35), rng.uniform(0.05, 0.15)
        triad = sum(tone(1046.5 * 2 ** ((tonic + step) / 12)) for step in (0, 4 - minor, 7))
        audio = level * (triad + hum * tone(110) + whistle * tone(7000)) + 10 ** (hiss / 20) * rng.normal(size=9600)
        write(folder / TONICS[tonic] / f"{index}.wav", audio)
        labels = {"root": TONICS[tonic], "key": KEYS[tonic + 12 * minor], "hum": hum, "whistle": whistle, "hiss": hiss}
        rows.append({"audio": f"{TONICS[tonic]}/{index}.wav", **labels})
    return folder, rows


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    folder, rng, rows = tmp_path_factory.mktemp("clicks"), np.random.default_rng(1), []
    for index in range(20):
        period, audio = rng.uniform(0.5, 0.9), 0.003 * rng.normal(size=3 * RATE)
        beats = np.arange(rng.uniform(0.1, period), 2.9, period)
        for start in (beats * RATE).astype(int):
            audio[start : start + 600] += 0.2 * rng.uniform(-1, 1, 600)
        write(folder / f"{index}.wav", audio)
        np.savetxt(folder / f"{index}.beats", beats)
        rows.append({"audio": f"{index}.wav", "beats": f"{index}.beats"})
    return folder, rows


@pytest.fixture(scope="module")
def study(mert2_dir, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return lambda data, task, model=mert2_dir, **options: probe(data, task, model, cache, progress=False, **options)


@slow
@pytest.mark.parametrize(
    ("sounds", "task", "columns", "measure", "learned", "chance"),
    [
        ("chords", "classes", ["root"], "accuracy", 0.85, 0.45),
        ("chords", "key", ["key"], "weighted_score", 0.8, 0.4),
        ("chords", "tags", ["hum", "whistle"], "auroc", 0.9, 0.68),
        ("chords", "values", ["hiss"], "r2", 0.8, 0.15),
        ("clicks", "beats", ["beats"], "beat_f1", 0.85, 0.45),
    ],
)
def test_a_probe_reads_true_labels_and_not_shuffled_ones(
    request, study, sounds, task, columns, measure, learned, chance
):
    folder, rows = request.getfixturevalue(sounds)
    others = random.Random(0).sample(rows, len(rows))
    write_csv(folder / "true.csv", rows)
    write_csv(
        folder / "shuffled.csv", [other | {"audio": row["audio"]} for row, other in zip(rows, others, strict=True)]
    )
    true, shuffled = (study(folder / f"{name}.csv", task, columns=columns)["test"] for name in ("true", "shuffled"))
    assert true[measure] > learned
    assert shuffled[measure] < chance


@slow
def test_validation_chooses_the_layer_and_the_epoch_whatever_the_test_says(study, chords):
    folder, rows = chords
    rows = [row | {"split": ("Train", "valid", "TEST")[index % 3]} for index, row in enumerate(rows[:96])]
    write_csv(folder / "given.csv", rows)
    write_csv(
        folder / "spoilt.csv", [row | {"hiss": -row["hiss"] - 90} if row["split"] == "TEST" else row for row in rows]
    )
    given, spoilt = (
        study(folder / f"{name}.csv", "values", columns=["hiss"], layers=[0, 3]) for name in ("given", "spoilt")
    )
    assert given["recordings"] == {"train": 32, "validation": 32, "test": 32}
    assert str(given["layer"]) == max(given["validation"], key=lambda layer: given["validation"][layer]["r2"])
    assert (given["layer"], given["epoch"], given["validation"]) == (
        spoilt["layer"],
        spoilt["epoch"],
        spoilt["validation"],
    )
    assert given["test"]["r2"] > 0.5 > 0 > spoilt["test"]["r2"]


@slow
def test_the_command_probes_a_folder_and_lists_a_bad_recording(mert2_dir, chords, tmp_path):
    data = shutil.copytree(chords[0], tmp_path / "data")
    (data / "C/broken.wav").write_bytes(b"RIFF")
    result = command(f"mert2 probe {data} --model {mert2_dir} --layers all --quiet", tmp_path)
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert (report["layer"], list(report["failed"])) == ("all", [str(data / "C/broken.wav")])
    assert report["test"]["accuracy"] > 0.85
    assert_refused(run("mert2", "probe", data, "--layers", "top"), "--layers must be")


@slow
def test_features_are_extracted_once_for_each_recording_and_model(mert2_dir, chords, tmp_path):
    data, cache = tmp_path / "data", tmp_path / "cache"
    for row in chords[1][:20]:
        (data / row["root"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(chords[0] / row["audio"], data / row["audio"])

    def written(model=mert2_dir, **options):
        before = {path: path.stat().st_ino for path in cache.glob("*.safetensors")}
        result = probe(data, "classes", model, cache, progress=False, **options)
        return sum(before.get(path) != path.stat().st_ino for path in cache.glob("*.safetensors")), result

    state, (count, first) = torch.get_rng_state(), written()
    assert count == 20
    assert written() == (0, first)
    assert torch.get_rng_state().equal(state)
    os.utime(data / "C/0.wav", (1, 1))
    assert written(layers=[1])[0] == 1
    sizes = {"subsampling_channels": (128, 8, 16), "subsampling_depths": (1, 1, 1), "quantizer_layer": 1}
    SemanticTokenizer(TokenizerConfig(16, 16, 2, 2, codebook_size=8, **sizes)).save_pretrained(tmp_path / "tokenizer")
    assert written(tmp_path / "tokenizer")[0] == 20


def test_two_probes_that_share_a_cache_keep_each_others_layers(mert2_dir, tmp_path, monkeypatch):
    def slowly(*arguments, write_tensors=caching.write_tensors):
        time.sleep(0.3)
        write_tensors(*arguments)

    monkeypatch.setattr(caching, "write_tensors", slowly)
    write(clip := tmp_path / "a.wav", tone(440))
    cache = caching.FeatureCache(tmp_path, False, 10, {})
    fills = [cache.fill(MERT2.from_pretrained(mert2_dir, progress=False), [clip], [n], False) for n in (1, 2)]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(list, fills)) == [[], []]
    assert cache.read(clip, [1, 2]).shape == (10, 64)


@slow
def test_a_preset_takes_table_9s_setting_for_the_full_song_model(study, chords, tmp_path):
    sizes = {"subsampling_channels": (128, 8, 8), "subsampling_depths": (1, 1, 1)}
    MERT2(MERT2Config(8, 8, 24, 2, **sizes)).save_pretrained(tmp_path)
    write_csv(chords[0] / "few.csv", chords[1][:12])
    result = study(chords[0] / "few.csv", "gtzan-genre", tmp_path, columns=["key"])
    assert (result["task"], result["layer"], result["learning_rate"]) == ("classes", 24, 5e-4)


def test_measures_have_their_published_values(tmp_path):
    key = Key(rows_of(*[{"key": "C major"}] * 5), ["key"], tmp_path)
    guesses = [KEYS.index(name) for name in ("C major", "G major", "F major", "A minor", "C minor")]
    scores = key.measure(list(torch.eye(24)[guesses, None]), key.targets)
    assert scores == pytest.approx({"weighted_score": (1 + 0.5 + 0 + 0.3 + 0.2) / 5, "accuracy": 0.2})

    tags = Tags(rows_of({"t": "all, a"}, {"t": "all;b"}, {"t": "A|all"}, {"t": "all"}), ["t"], tmp_path)
    scores = tags.measure(list(torch.tensor([[4.0, 0, 1], [3, 0, 9], [2, 0, 1], [1, 0, 1]])[:, None]), tags.targets)
    assert scores == pytest.approx({"auroc": (3 / 4 + 1) / 2, "average_precision": (5 / 6 + 1) / 2})

    values = Values(rows_of({"a": 1, "b": 50}, {"a": 3, "b": 10}), ["a", "b"], tmp_path)
    values.calibrate(values.targets)
    scores = values.measure(list(torch.tensor([[[-1, 0.5]], [[1, -0.5]]]) / 2**0.5), values.targets)
    assert scores == pytest.approx({"r2": 0.875, "r2_a": 1, "r2_b": 0.75})

    (tmp_path / "a.beats").write_text("1.0\n2.0\n9.0\n")
    beats, logits = Beats(rows_of({"b": "a.beats"}), ["b"], tmp_path), torch.full((300, 1), -1.0)
    logits[[106, 208]] = 1
    assert beats.measure([logits], beats.targets) == {"beat_f1": 0.5}


def test_a_frame_probe_acts_on_features_that_are_interpolated_to_100_hz():
    features = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    network = Probe([Example(features, torch.zeros(1))], width=4, outputs=1, steps_per_frame=4).eval()
    (fast,) = network([features])
    network.steps_per_frame = 1
    (plain,) = network([F.interpolate(features.T[None], 21, mode="linear", align_corners=True)[0].T])
    assert_within(fast[:21], plain, 1e-5)
    assert_within(fast[::4], network([features])[0], 1e-5)


def test_labels_are_read_as_data_sets_write_them(tmp_path):
    keys = [
        KEYS[read_key(row, "k")] for row in rows_of(*({"k": k} for k in ("Gb min", "F♯m", "f#:MINOR", "Cb", "BbM")))
    ]
    assert keys == ["F# minor"] * 3 + ["B major", "A# major"]
    assert read_tags(rows_of({"t": ["Rock", "hip hop"]}), ["t"]) == [{"rock", "hip hop"}]
    assert read_tags(rows_of({"a": "TRUE", "b": 0}), ["a", "b", "c"]) == [{"a"}]
    assert read_tags(rows_of({"t": "1"}, {"t": "0"}, {}), ["t"]) == [{"t"}, set(), set()]
    assert read_tags(rows_of({"t": "1"}, {"t": "0"}, {"t": "1;2"}), ["t"]) == [{"1"}, {"0"}, {"1", "2"}]
    (tmp_path / "a.beats").write_text("time;beat\r\n0,5;1\r\n\r\n1,25;2\r\n", encoding="utf-16", newline="")
    assert read_beats(tmp_path / "a.beats").tolist() == [0.5, 1.25]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_seeded_split_is_even_and_a_given_one_is_kept(tmp_path):
    touch(tmp_path, *(f"Train/{label}/{n}.wav" for label in "ab" for n in range(10)), "test/a/x.wav", "test/b/y.MP3")

    def split(folder, seed):
        clips, _ = read_clips(folder, "classes")
        clips = with_splits(clips, [ord(clip.labels.text("label")) for clip in clips], seed)
        return [(clip.split, clip.labels.text("label")) for clip in clips]

    for folder, counts in {tmp_path / "Train": (6, 2, 2), tmp_path: (8, 2, 1)}.items():
        expected = zip(("train", "validation", "test"), counts, strict=True)
        assert Counter(split(folder, 0)) == {(name, label): count for name, count in expected for label in "ab"}
        assert split(folder, 0) == split(folder, 0) != split(folder, 1)


@pytest.mark.parametrize(
    ("task", "table", "cause"),
    [
        ("genre", "audio,label\n0.wav,a", "no task genre"),
        ("classes", "name,label\n0.wav,a", "has these columns: audio"),
        ("classes", "audio\n0.wav", "no column of labels"),
        ("classes", "audio,genre,artist\n0.wav,a,b", "--column, from genre, artist"),
        ("classes", "audio,label\n0.wav,a\nx.wav,a", "line 3: there is no file"),
        ("classes", "audio,label\n0.wav,a\n./0.wav,b", "line 3: .* listed twice"),
        ("classes", "audio,label\n0.wav,a\n1.wav,", "line 3: label is empty"),
        ("classes", "audio,label,split\n0.wav,a,fold 1", "split must be"),
        ("classes", "audio,label\n0.wav,a\n1.wav,b\n2.wav,a", "too few recordings"),
        ("tags", "audio,label\n0.wav,a\n1.wav,a\n2.wav,a", "the same label"),
        ("tags", "audio,rock,id\n0.wav,1,7", "id must be 1 or 0"),
        ("values", "audio,valence\n0.wav,high", "must be a number"),
        ("values", "audio,a,b\n0.wav,1,5\n1.wav,2,5\n2.wav,3,5", "the same b"),
        ("key", "audio,key\n0.wav,a", "'a' is not a key"),
        ("beats", "audio,beats\n0.wav,ms.beats", "in seconds"),
    ],
)
def test_a_bad_table_is_refused_before_the_model_is_looked_for(tmp_path, task, table, cause):
    touch(tmp_path, "0.wav", "1.wav", "2.wav")
    (tmp_path / "ms.beats").write_text("500\n1000\n")
    (tmp_path / "table.csv").write_text(table)
    with pytest.raises(InputError, match=cause):
        probe(tmp_path / "table.csv", task, tmp_path / "no model", tmp_path / "cache")


@pytest.mark.parametrize(
    ("extra", "task", "options", "cause"),
    [
        ("loose.wav", "classes", {}, "loose.wav has no label"),
        ("train/a/1.wav", "classes", {}, "must be below one of"),
        ("", "values", {}, "need a table"),
        ("", "beats", {}, r"there is no file .*\.beats"),
        ("", "classes", {"layers": [4]}, "from 0 to 3"),
        ("", "classes", {"learning_rate": 0}, "above 0"),
        ("", "gtzan-genre", {}, "give --layers"),
    ],
)
def test_a_bad_folder_or_setting_is_refused(study, tmp_path, extra, task, options, cause):
    touch(tmp_path, extra or "notes.txt", *(f"{label}/{n}.wav" for label in "ab" for n in range(5)))
    with pytest.raises(InputError, match=cause):
        study(tmp_path, task, **options)
