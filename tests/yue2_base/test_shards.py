import os
from types import SimpleNamespace

import pytest
import torch

from yue2_base import InputError
from yue2_base.training import shards
from yue2_base.training.shards import Shards, prepare
from yue2_base.training.sources import find_sources


def items(*numbers, stamp=""):
    return [SimpleNamespace(name=str(number), stamp=stamp) for number in numbers]


class Maker:
    def __init__(self, **errors):
        self.errors, self.made = errors, []

    def __call__(self, item):
        if error := self.errors.get(f"at{item.name}"):
            raise error
        self.made.append(item.name)
        return {"rows": torch.arange(int(item.name) + 3), "stamp_was": item.stamp, "absent": None}


def names(*folders):
    return "".join(song.name for song in Shards.open(*folders))


def test_songs_come_back_across_shards_and_bad_ones_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 50)
    report = prepare(items(*range(6)), tmp_path, {"rate": 25}, Maker(at2=InputError("it is silent")), progress=False)
    assert (report["prepared"], report["skipped"]) == (5, {"2": "it is silent"})
    assert len(list(tmp_path.glob("shard-*"))) > 1
    songs = Shards.open(tmp_path)
    assert (names(tmp_path), songs.settings) == ("01345", {"rate": 25})
    assert (songs[4].length("rows"), songs[4].read("rows", 2, 4).tolist()) == (8, [2, 3])
    assert "absent" not in songs[0]


def test_an_interrupted_run_keeps_its_songs_and_goes_on(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        prepare(items(0, 1, 2, 3), tmp_path, {}, Maker(at2=KeyboardInterrupt()), progress=False)
    assert names(tmp_path) == "01"
    assert "2 songs" in caplog.text
    prepare(items(0, 1, 2, 3), tmp_path, {}, again := Maker(), progress=False)
    assert (again.made, names(tmp_path)) == (["2", "3"], "0123")


def test_an_edited_song_is_made_again_and_a_removed_one_leaves(tmp_path):
    prepare(items(0, 1, 2), tmp_path, {}, Maker(), progress=False)
    prepare(items(0) + items(1, stamp="edited"), tmp_path, {}, again := Maker(), progress=False)
    assert again.made == ["1"]
    assert [song.facts["stamp_was"] for song in Shards.open(tmp_path)] == ["", "edited"]


def test_ranks_share_the_songs_and_their_number_may_change(tmp_path, monkeypatch):
    made = []
    for rank, ranks in [(1, 3), (0, 2), (1, 2)]:
        for name, value in {"RANK": rank, "WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "run"}.items():
            monkeypatch.setenv(name, str(value))
        prepare(items(*range(6)), tmp_path, {}, maker := Maker(), progress=False)
        made.append("".join(maker.made))
    assert (made, names(tmp_path)) == (["14", "02", "35"], "012345")


def test_songs_made_in_different_ways_never_meet(tmp_path):
    for name, vae in [("a", "old"), ("b", "old"), ("c", "new")]:
        prepare(items(1), tmp_path / name, {"vae": vae}, Maker(), progress=False)
    assert names(tmp_path / "a", tmp_path / "b") == "11"
    with pytest.raises(InputError, match="another vae"):
        Shards.open(tmp_path / "a", tmp_path / "c")
    with pytest.raises(InputError, match="another vae"):
        prepare(items(2), tmp_path / "a", {"vae": "new"}, Maker())


def test_a_folder_that_is_being_prepared_is_refused_to_another_command(tmp_path):
    def meanwhile(item):
        return prepare(items(2), tmp_path, {"vae": "new"}, Maker()) if item.name == "0" else Maker()(item)

    report = prepare(items(0, 1), tmp_path, {"vae": "old"}, meanwhile, progress=False)
    assert "another command is preparing" in report["skipped"]["0"]
    assert (names(tmp_path), Shards.open(tmp_path).settings) == ("1", {"vae": "old"})


def test_the_users_files_in_the_output_folder_are_safe(tmp_path):
    (tmp_path / "index-artists.json").write_text("[]")
    prepare(items(1), tmp_path, {}, Maker(), progress=False)
    assert (names(tmp_path), (tmp_path / "index-artists.json").read_text()) == ("1", "[]")
    (tmp_path / "dataset.json").write_text('{"audio": "a.wav"}')
    with pytest.raises(InputError, match="would be overwritten"):
        prepare(items(1), tmp_path, {}, Maker())


def test_another_packages_songs_are_refused(tmp_path):
    prepare(items(1), tmp_path, {"rate": 25}, Maker(), progress=False)
    with pytest.raises(InputError, match="prepared without codebook_size"):
        Shards.open(tmp_path).settings["codebook_size"]


def test_a_cut_shard_and_an_unprepared_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="run `prepare` first"):
        Shards.open(tmp_path)
    prepare(items(1), tmp_path, {}, Maker(), progress=False)
    (shard,) = tmp_path.glob("shard-*")
    os.truncate(shard, 20)
    with pytest.raises(InputError, match=f"{shard.name} is damaged"):
        Shards.open(tmp_path)


def test_files_beside_a_recording_are_its_own_in_any_case_and_encoding(tmp_path):
    for name in ("Take 1.WAV", "Take 1.2.mp3"):
        (tmp_path / name).touch()
    (tmp_path / "take 1.Lyrics.TXT").write_text("süß\r\n", "utf-16", newline="")
    second, first = find_sources(tmp_path)
    assert (first.name, first.text("lyrics"), second.text("lyrics")) == ("Take 1.WAV", "süß\n", None)
    before = first.stamp, second.stamp
    (tmp_path / "take 1.Lyrics.TXT").write_text("other")
    assert (first.stamp != before[0], second.stamp == before[1]) == (True, True)


def test_a_manifest_gives_texts_in_cells_or_files(tmp_path):
    (tmp_path / "words.txt").write_text("la")
    (tmp_path / "songs.csv").write_text("My songs\n\nAudio;Style;Lyrics path\nalbum\\a.wav;jazz;words.txt\n")
    (source,) = find_sources(tmp_path / "songs.csv")
    assert (source.audio, source.text("style"), source.text("lyrics")) == (tmp_path / "album/a.wav", "jazz", "la")
    (tmp_path / "songs.jsonl").write_text('{"audio": "a.wav"}\n{"audio": "a.wav"}')
    with pytest.raises(InputError, match=r"lists a\.wav twice"):
        find_sources(tmp_path / "songs.jsonl")
