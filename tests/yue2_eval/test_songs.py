import json
import os
import re
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from typer import Exit

from tests.support import command_line, read_json, run, stand_in_hub
from yue2_base import InputError
from yue2_base.audio import write_audio
from yue2_eval import judges
from yue2_eval.commands.options import Models
from yue2_eval.commands.songs import songs
from yue2_eval.songs import find_songs

HOSTILE = '=<img src=x onerror=document.title=1> & "so" on'


def write_tone(path, level=0.5):
    write_audio(path, np.tile(level * np.sin(np.arange(24_000) / 10), (2, 1)), 24_000)


@pytest.fixture
def folder(tmp_path):
    for name, level in {"a.wav": 0.25, "b #1.flac": 0.5, "quiet.wav": 0}.items():
        write_tone(tmp_path / "mine" / name, level)
    (tmp_path / "mine/broken.mp3").write_text("no")
    rows = [{"id": name, "style": f"{HOSTILE} {name}"} for name in ("a", "B #1", "quiet", "broken", "absent")]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


@pytest.fixture
def heard(monkeypatch):
    """Installs the judge `peak`, as a user could, and lists the songs that it is given."""
    given = []

    class Peak(judges.Judge):
        name, rate, modules, extra, default_model, fields = "peak", 8000, (), "", "none", ("style",)

        def __init__(self, model, device, transcriber):
            if model == "broken":
                raise InputError("cannot load it")
            self.interrupts = model == "interrupted"

        def __call__(self, audio, song):
            if self.interrupts and len(given) == 1:
                raise KeyboardInterrupt
            given.append(song.id)
            return {"peak": round(float(np.abs(audio[100:-100]).max()), 2)}

    monkeypatch.setitem(judges.JUDGES, "peak", Peak)
    return given


def score(folder, **options):
    with pytest.raises(Exit):
        songs(folder / "mine", prompts=folder / "prompts.jsonl", output=folder / "out", **options)
    return read_json(folder / "out/songs.json")


def test_missing_silent_and_unreadable_songs_are_counted_and_listed(folder, heard):
    result = score(folder, judge=["peak"])
    assert result["summary"]["systems"] == {"mine": {"peak": 0.375}}
    assert {song: problem[:11] for song, problem in result["problems"].items()} == {
        "quiet": "silent",
        "broken": "cannot read",
        "absent": "missing",
    }
    assert "mine,peak,0.375,2,5" in (folder / "out/songs-means.csv").read_text("utf-8-sig")


def test_scoring_resumes_and_is_repeated_only_for_what_changed(folder, heard):
    with pytest.raises(KeyboardInterrupt):
        score(folder, judge=["peak=interrupted"])
    heard.append("resumed")
    score(folder, judge=["peak=interrupted"])
    write_tone(folder / "mine/a.wav", 0.75)
    assert score(folder, judge=["peak=interrupted"])["summary"]["systems"]["mine"]["peak"] == 0.625
    assert heard == ["a", "resumed", "B #1", "a"]


def test_runs_with_different_judges_fill_one_folder_that_no_other_system_can_take(folder, heard):
    (folder / "other.csv").write_text("File;SongBench Avg;Remark\na.wav;6,5;fine\n")
    score(folder, scores=[folder / "other.csv"])
    result = score(folder, judge=["peak"])
    assert result["summary"]["systems"]["mine"] == {"peak": 0.375, "songbench_avg": 6.5}
    assert "does not list it" in result["problems"]["B #1"]
    shutil.copytree(folder / "mine", folder / "theirs/mine")
    with pytest.raises(InputError, match="holds the results of"):
        songs(folder / "theirs/mine", output=folder / "out")
    assert score(folder, name="renamed")["summary"]["systems"].keys() == {"renamed"}


def test_the_newest_source_of_a_metric_counts_and_files_of_one_name_do_not_replace_each_other(folder):
    for name, text in {"x/result.csv": "id,pq\na,1", "y/result.csv": "id,q3o\na,2", "z/new.csv": "id,pq\na,3"}.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    first = score(folder, scores=[folder / "x/result.csv", folder / "y/result.csv"])
    assert first["summary"]["systems"]["mine"] == {"pq": 1, "q3o": 2}
    assert score(folder, scores=[folder / "z/new.csv"])["summary"]["systems"]["mine"] == {"pq": 3, "q3o": 2}


def test_no_file_of_the_users_is_touched(folder):
    (folder / "home/.cache").mkdir(parents=True)
    (folder / "home/report.html").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        songs(folder / "mine", output=folder / "home")
    score(folder)
    (folder / "out/songs-ratings.csv").write_text("id,pq\na,1")
    score(folder, scores=[folder / "out/songs-ratings.csv"])
    assert (folder / "out/songs-ratings.csv").exists()


def test_a_model_that_cannot_be_loaded_hides_no_earlier_scores(folder, heard):
    score(folder, judge=["peak"])
    with pytest.raises(InputError, match="cannot load"):
        score(folder, judge=["peak=broken"])
    assert score(folder)["summary"]["systems"] == {"mine": {"peak": 0.375}}


def test_ranks_share_the_songs_and_the_last_has_them_all(folder, heard, monkeypatch):
    for rank, expected in (("1", ["B #1"]), ("0", ["B #1", "a"])):
        for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": rank}.items():
            monkeypatch.setenv(name, value)
        songs(folder / "mine", ["peak"], folder / "prompts.jsonl", output=folder / "out")
        assert heard == expected
    assert read_json(folder / "out/songs.json")["summary"]["systems"] == {"mine": {"peak": 0.375}}


def test_a_row_gets_only_the_file_that_it_names_and_a_style_alone_makes_no_prompt(tmp_path):
    for name in ("2.wav", "10.wav", "1.wav"):
        write_tone(tmp_path / "in" / name)
    assert [song.id for song in find_songs(tmp_path / "in")] == ["1", "2", "10"]
    (tmp_path / "list.csv").write_text("id,file,style\n1,2.wav,pop\n2,3.wav,pop")
    found = [
        (song.audio and song.audio.name, song.prompt) for song in find_songs(tmp_path / "in", tmp_path / "list.csv")
    ]
    assert found == [("2.wav", "1"), (None, "2")]


def test_a_score_left_empty_is_listed(folder):
    (folder / "other.csv").write_text("id,pq,mulan\na,8,0.5\nb #1,7,NaN\n")
    assert score(folder, scores=[folder / "other.csv"])["problems"]["B #1"] == "other.csv: mulan is empty"


def test_a_judge_that_is_not_installed_is_named_before_any_scoring(folder, heard, monkeypatch):
    monkeypatch.setattr(judges.JUDGES["mulan"], "modules", ("a_package_that_is_absent",))
    with pytest.raises(InputError, match=r"mulan needs .*pip install"):
        score(folder, judge=["peak", "mulan"])
    assert not heard


def test_a_loose_file_takes_the_lyrics_and_score_beside_it_and_equal_requests_share_a_prompt(tmp_path):
    for name in ("x.wav", "x.mp3", "y/z.WAV"):
        write_tone(tmp_path / name)
    (tmp_path / "x.txt").write_text("la", encoding="utf-16")
    (tmp_path / "y/z.abc").write_text("X:1")
    (tmp_path / "y/z.lyrics.txt").write_text("lo")
    (tmp_path / "y/z.style.txt").write_text("pop\n")
    assert [(song.id, song.prompt, song.style, song.lyrics, song.abc) for song in find_songs(tmp_path)] == [
        ("x.mp3", "x.mp3", "", "la", None),
        ("x.wav", "x.mp3", "", "la", None),
        ("y/z", "y/z", "pop", "lo", "X:1"),
    ]


def test_a_name_as_macos_stores_it_is_found_as_people_type_it(tmp_path):
    write_tone(tmp_path / "in/cafe\u0301.wav")
    (tmp_path / "list.csv").write_text("id,style\nCaf\u00e9,pop", encoding="utf-8")
    assert find_songs(tmp_path / "in", tmp_path / "list.csv")[0].audio


def test_offline_a_makers_own_loader_asks_the_hub_for_nothing(folder, heard, monkeypatch, mert2_dir):
    def load(self, *_):
        self.interrupts = False
        hf_hub_download("maker/tower", "config.json", endpoint=address, cache_dir=folder / "cache")

    monkeypatch.setattr(judges.JUDGES["peak"], "__init__", load)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with stand_in_hub({"maker/tower": mert2_dir}) as (address, fetched):
        with pytest.raises(FileNotFoundError):
            score(folder, judge=["peak"], models=Models(offline=True))
        assert not fetched
        score(folder, judge=["peak"])
        assert fetched == ["config.json"]


@pytest.mark.slow
def test_under_torchrun_the_ranks_fill_one_result(folder):
    (folder / "other.csv").write_text("id,pq\na,8\nb #1,7")
    ranks = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", "--"
    line = command_line("yue2-eval", "songs", "mine", "--scores", "other.csv")
    assert run("torchrun", *ranks, *line, cwd=folder).returncode == 0
    assert read_json(folder / "results/songs.json")["summary"]["systems"] == {"mine": {"pq": 7.5}}


def test_the_report_holds_its_songs_and_keeps_text_as_text(folder, heard):
    (folder / "all.csv").write_text("id,songbench_avg,songeval_avg,mulan,amcaps,q3o\na,6,4,0.4,0.3,4")
    with (folder / "prompts.jsonl").open("a") as file:
        file.write("\n" + json.dumps({"id": HOSTILE}))
    score(folder, judge=["peak"], scores=[folder / "all.csv"], name="<b>")
    page = (folder / "out/report.html").read_text("utf-8")
    assert page.count('src="data:audio/mpeg;base64,') == 3
    assert page.count("<circle") == 18
    assert "<img" not in page
    assert "<b>" not in page
    assert re.findall(r'href="(?!data:)(.*?)"', page) == ["../mine/a.wav", "../mine/b%20%231.flac", "../mine/quiet.wav"]
    assert "'=<img" in (folder / "out/songs-songs.csv").read_text("utf-8-sig")


@pytest.mark.slow
def test_in_a_browser_the_report_plays_its_songs_without_their_files(folder, heard):
    from playwright.sync_api import sync_playwright

    score(folder, judge=["peak"])
    shutil.rmtree(folder / "mine")
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium") or pytest.skip("needs chromium")
        page = playwright.chromium.launch(executable_path=path).new_page()
        page.goto((folder / "out/report.html").as_uri())
        assert page.locator("circle").count() == 17
        assert page.title() == "Evaluation: out"
        assert page.locator("audio").first.evaluate("a => a.play().then(() => a.duration)") == pytest.approx(1, abs=0.1)
