import io
import json
import shutil
import wave

import numpy as np
import pytest

import singable
import yue2_score
from tests.support import SHEETSAGE2
from tests.yue2_studio.serving import BROKEN, TUNE
from yue2 import GenerationConfig, SongResult, YuE2Pipeline
from yue2_base.audio import read_audio


@pytest.fixture(scope="module")
def first(server):
    return server.result(id="first", title="Søng / one", style="folk", lyrics="la", abc=TUNE, seed=5)["song"]


def samples(wav):
    with wave.open(io.BytesIO(wav)) as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 48_000)
        return np.frombuffer(file.readframes(10**6), "<i2").reshape(-1, 2) / 32767


def test_a_song_is_the_pipelines_and_the_library_is_the_ordinary_folders(server, first, model_dir, vae_dir):
    saved = SongResult.load(server.library / first)
    settings = GenerationConfig.from_dict(saved.config["generation"])
    pipe = YuE2Pipeline.from_pretrained(model_dir, vae=vae_dir, dtype="float32", generation_config=settings)
    song = pipe("folk", "la", abc=TUNE, seed=5)
    np.testing.assert_allclose(saved.audio, song.audio, atol=1e-4)
    song.save_artifacts(server.library / "tries" / "by hand #1")
    (server.library / "heard").mkdir()
    (server.library / "heard/result.json").write_text("{}")
    assert [each["id"] for each in server.get("/api/songs", params={"search": "HAND"}).json()] == ["tries/by hand #1"]
    assert "heard" not in [each["id"] for each in server.get("/api/songs").json()]
    assert server.get("/api/songs/tries/by hand %231").json()["abc"] == TUNE


def test_a_plan_can_be_followed_to_its_score(server):
    job = server.submit(kind="plan", style="folk").json()
    lines = server.get(f"/api/jobs/{job['id']}/events").text.splitlines()
    last = json.loads([line for line in lines if line.startswith("data:")][-1][5:])
    assert last == server.job(job["id"])
    assert (last["state"], last["result"]["style"]) == ("done", "folk")
    assert last["result"]["abc"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_stream_is_the_song_that_is_saved(server, stream):
    name = server.submit(style="folk", stream=stream).json()["id"]
    for _ in ("while it is made", "afterwards"):
        heard = samples(server.get(f"/api/jobs/{name}/stream").content)
        np.testing.assert_allclose(heard, SongResult.load(server.library / name).audio, atol=1e-4)


def test_versions_say_what_changed(server, first):
    higher = server.post("/api/scores/edit", json={"abc": TUNE, "edits": {"transpose": 2}}).json()
    edited = server.result(parent=first, abc=higher["abc"], style="jazz")["song"]
    retaken = server.result(kind="retake", parent=edited, start=0.1, end=0.3)["song"]
    extended = server.result(kind="extend", parent=first, lyrics="[Chorus]\nlo")["song"]
    song = server.get(f"/api/songs/{retaken}").json()
    assert (song["title"], song["lyrics"], song["abc"]) == ("Søng / one", "la", higher["abc"])
    versions = server.get(f"/api/songs/{retaken}/versions.json").json()
    assert [(each["id"], each["parent"], each["operation"]) for each in versions] == [
        (first, None, None),
        (edited, first, "edit"),
        (retaken, edited, "retake"),
        (extended, first, "extend"),
    ]
    assert versions[1]["changes"] == ["style changed", *higher["changes"]]
    assert server.post("/api/scores/compare", json={"old": TUNE, "new": song["abc"]}).json() == higher["changes"]


def test_a_version_keeps_its_parents_seed_unless_nothing_changes_and_outlasts_damage_to_it(server):
    parent = server.result(style="folk", seed=3)["song"]
    songs = [server.result(parent=parent, style=style)["song"] for style in ("folk", "jazz")]
    assert [server.get(f"/api/songs/{song}").json()["seed"] == 3 for song in songs] == [False, True]
    (server.library / parent / "plan.json").unlink()
    assert len(server.get(f"/api/songs/{songs[0]}/versions.json").json()) == 3


def test_downloads_hold_the_song(server, first, tmp_path):
    for name in ("audio.flac", "audio.mp3", "score.abc", "score.mid"):
        answer = server.get(f"/api/songs/{first}/{name}")
        (tmp_path / name).write_bytes(answer.content)
    assert answer.headers["content-disposition"] == "attachment; filename*=utf-8''S%C3%B8ng%20%2F%20one.mid"
    assert read_audio(tmp_path / "audio.mp3", 48_000).shape == read_audio(tmp_path / "audio.flac", 48_000).shape
    assert yue2_score.load(tmp_path / "score.mid").to_abc() == (tmp_path / "score.abc").read_text() == TUNE
    imported = server.post("/api/scores/import", files={"file": ("My Tune.MID", answer.content)})
    assert imported.json()["abc"] == TUNE
    assert server.get(f"/api/songs/{first}/audio.flac", headers={"Range": "bytes=0-3"}).content == b"fLaC"


def test_a_removed_song_is_kept_in_the_trash(server, first):
    for _ in range(2):
        shutil.copytree(server.library / first, server.library / "copy")
        assert server.patch("/api/songs/copy", json={"title": "Other"}).json()["title"] == "Other"
        assert server.delete("/api/songs/copy").status_code == 204
    assert server.get("/api/songs/copy").status_code == 404
    assert [SongResult.load(server.library / ".trash" / name).abc for name in ("copy", "copy-2")] == [TUNE] * 2


def test_an_upload_is_transcribed_and_not_kept(server, song_file):
    job = server.post("/api/recordings?wait=100", files={"file": ("../../a.wav", song_file.read_bytes())}).json()
    assert job["result"]["abc"].startswith(SHEETSAGE2.facts["songs"]["song"]["abc"].partition("% chorus")[0])
    refused = server.post("/api/recordings", files={"file": ("a.mp3", b"no sound")})
    assert refused.json()["detail"].startswith("cannot read the recording as audio")
    assert not list(server.library.glob(".studio/work/*"))


def test_a_request_that_is_sent_twice_is_one_job(server, first):
    again = server.submit(id="first", title="Søng / one", style="folk", lyrics="la", abc=TUNE, seed=5)
    assert again.json() == server.job("first")
    named = server.submit(kind="plan", style="", wait=100).json()
    assert server.submit(kind="plan", style="", id=named["id"]).json() == named
    assert server.delete("/api/jobs/first").json()["state"] == "done"
    (server.library / "mine").mkdir()
    assert [server.submit(id=name, style="pop").status_code for name in ("first", "mine")] == [409, 409]


@pytest.mark.parametrize(
    ("order", "status", "cause"),
    [
        ({}, 422, "needs style"),
        ({"style": "", "abc": BROKEN}, 422, "line 11, bar 2"),
        ({"style": "", "key": "H"}, 422, "H"),
        ({"style": "", "seed": -1}, 422, "seed"),
        ({"style": "\ud800"}, 422, "style"),
        ({"style": "", "seconds": float("nan")}, 422, "seconds"),
        ({"style": "", "lyrics": "😀 a" * 16_000}, 422, "exceeds the context length"),
        ({"kind": "dance"}, 422, "kind"),
        ({"kind": "plan", "style": "", "cot": "off"}, 422, "no score"),
        ({"kind": "retake", "parent": "first", "start": 3, "end": 4}, 422, "span"),
        ({"kind": "extend", "parent": "none"}, 404, "no song"),
        ({"kind": "transcribe"}, 422, "name a recording"),
    ],
)
def test_a_mistake_is_refused_before_it_is_a_job(server, first, order, status, cause):
    before, body = server.get("/api/jobs").json(), json.dumps({"kind": "render"} | order)
    answer = server.post("/api/jobs", content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text
    assert server.get("/api/jobs").json() == before


def test_a_check_gives_the_place_of_a_problem_or_the_engraving(server):
    problem = server.post("/api/scores/check", json={"abc": BROKEN}).json()["problem"]
    assert (problem["line"], problem["bar"]) == (11, 2)
    sheet = server.post("/api/scores/check", json={"abc": TUNE, "style": "80 BPM", "width": 600}).json()
    assert sheet["svg"] == yue2_score.Score.from_abc(TUNE).to_svg(600)
    assert (sheet["sections"][0]["chords"], len(sheet["warnings"])) == ("C | F | G | C", 1)


def test_lyrics_are_set_against_the_notes_and_written_for_them(server):
    fit = server.post("/api/scores/fit", json={"abc": TUNE, "lyrics": "[Verse]\nMorning light"}).json()
    assert [(line["syllables"], line["notes"]) for line in fit["facts"]["lines"]] == [(3, 13)]
    written = server.result(kind="lyrics", abc=TUNE)["lyrics"]
    assert singable.check(yue2_score.Score.from_abc(TUNE), written).ok
    silent = yue2_score.Score.from_abc(TUNE).to_instrument().to_abc()
    assert "no vocal notes" in server.post("/api/scores/fit", json={"abc": silent, "lyrics": "la"}).json()["problem"]
    assert "no vocal notes" in server.submit(kind="lyrics", abc=silent).json()["detail"]


def test_the_apis_documentation_comes_from_the_studio_itself(server):
    assert "/api/jobs/{job}/stream" in server.get("/openapi.json").json()["paths"]
    assert "//" not in server.get("/docs").text.replace("<!DOCTYPE", "")
