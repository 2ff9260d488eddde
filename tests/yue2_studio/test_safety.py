import io
import shutil
import signal
import wave
from contextlib import closing
from threading import Event

import anyio
import pytest
from starlette.testclient import TestClient

from tests.support import assert_refused, read_json, run
from tests.yue2_studio.serving import TUNE, running, tiny
from yue2 import GenerationConfig, YuE2Pipeline
from yue2_studio import limits
from yue2_studio.orders import Render
from yue2_studio.server import application
from yue2_studio.studio import Studio

TOKEN = "sixteen; letters or more"
ROUTES = ["/", "/main.js", "/docs", "/api/songs", "/mcp"]


@pytest.fixture
def studio(model_dir, vae_dir, tmp_path):
    with closing(Studio(YuE2Pipeline.from_pretrained(model_dir, vae=vae_dir), tmp_path, "tiny")) as studio:
        yield studio


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "requires a token"),
        (["--allow-host", "studio.example"], "requires a token"),
        (["--host", "0.0.0.0", "--token", "short"], "at least 16"),
    ],
)
def test_listening_beyond_localhost_requires_a_token(flags, cause, tmp_path):
    assert_refused(run("yue2-studio", *flags, cwd=tmp_path), cause)


def test_a_token_is_needed_for_everything(studio):
    client = TestClient(application(studio, TOKEN, ["Studio.example"]), "http://studio.example")
    for route in [*ROUTES, "/?token=wrong", f"/api/songs?token={TOKEN}"]:
        assert client.get(route, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert client.get("/api/songs", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert str(client.get("/", params={"token": TOKEN}).url) == "http://studio.example/"
    hosts = {"studio.example": 200, "192.0.2.7:7820": 200, "other.example": 400}
    assert {host: client.get("/api/songs", headers={"Host": host}).status_code for host in hosts} == hosts


@pytest.mark.parametrize("route", ROUTES)
def test_other_origins_and_unknown_hosts_are_refused(server, route):
    for host in ("other.example", "localhost.other.example", "192.0.2.7", "["):
        assert server.get(route, headers={"Host": host}).status_code == 400
    foreign = [{"Origin": origin} for origin in ("http://other.example", "http://127.0.0.1:1", "null")]
    for headers in [*foreign, {"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}]:
        assert {server.request(method, route, headers=headers).status_code for method in ("GET", "POST")} == {403}


def test_the_page_itself_may_call_and_be_linked_to_but_not_framed(server):
    assert server.get("/api/songs", headers={"Origin": server.address, "Sec-Fetch-Site": "same-origin"}).is_success
    page = server.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert (page.status_code, page.headers["x-frame-options"]) == (200, "DENY")


def test_a_request_cannot_name_a_path_outside_the_library_a_url_or_a_model(server, song_file):
    outside = shutil.copytree(server.library / server.result(style="")["song"], server.library.parent / "outside")
    (server.library / "link").symlink_to(outside)
    (server.library / "link.wav").symlink_to(song_file)
    names = ["../outside", str(outside), "link", "link.wav", str(song_file), ".studio/lock", "", "a\0", "x" * 400]
    for name in [*names, f"{server.address}/icon.svg", song_file.as_uri()]:
        assert server.submit(kind="transcribe", recording=name).status_code == 404, name
        assert server.submit(kind="extend", parent=name).status_code == 404, name
    for name in ("%2E%2E/outside", "..%2Foutside", str(outside), "link"):
        assert server.get(f"/api/songs/{name}/audio.flac").status_code == 404
        assert server.delete(f"/api/songs/{name}").status_code == 404
    assert "link" not in [song["id"] for song in server.get("/api/songs").json()]
    for field in (
        {"model": "nano"},
        {"lora": "a"},
        {"abc_file": "a"},
        {"id": "../a"},
        {"abc": str(outside / "score.abc")},
    ):
        assert server.submit(style="", **field).status_code == 422
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{song_file}\n#EXT-X-ENDLIST\n"
    assert server.post("/api/recordings", files={"file": ("a.m3u8", playlist)}).status_code == 422


def test_what_is_too_large_gets_413(server):
    with wave.open(long := io.BytesIO(), "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000 * (limits.SECONDS + 1)))
    form = {"Content-Type": "multipart/form-data; boundary=a"}
    endless = iter([b'--a\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', *[bytes(2**20)] * 301])
    answers = [
        server.post("/api/recordings", content=endless, headers=form),
        server.post("/api/recordings", files={"file": ("long.wav", long.getvalue())}),
        server.post("/api/scores/import", files={"file": ("a.abc", bytes(limits.SCORE_BYTES))}),
        server.post("/api/scores/export.flac", json={"abc": TUNE + TUNE.partition("% verse\n")[2] * 120}),
        server.submit(style="", lyrics="a" * 50_001),
        server.submit(style="a" * limits.JSON_BYTES),
    ]
    assert [answer.status_code for answer in answers] == [413] * len(answers)


def test_a_full_queue_gets_429_until_there_is_room(studio):
    client, gate = TestClient(application(studio), "http://localhost"), Event()
    studio.worker.submit_call(lambda _: gate.wait(60))
    order = {"kind": "plan", "style": ""}
    answers = [client.post("/api/jobs", json=order) for _ in range(limits.WAITING_JOBS + 1)]
    assert [answer.status_code for answer in answers] == [202] * limits.WAITING_JOBS + [429]
    assert client.delete(f"/api/jobs/{answers[0].json()['id']}").json()["state"] == "cancelled"
    assert client.post("/api/jobs", json=order).status_code == 202
    studio.jobs.close()
    gate.set()


def test_a_library_and_a_port_take_one_studio(server, tmp_path):
    assert_refused(run("yue2-studio", "--library", server.library, "--port", 0), server.address)
    assert_refused(run("yue2-studio", "--port", server.base_url.port, cwd=tmp_path), "cannot listen")


@pytest.mark.slow
def test_accepted_jobs_are_finished_after_a_kill_even_with_other_settings(
    model_dir, vae_dir, adapter_dir, mert2_dir, song_file, tmp_path
):
    library = tmp_path / "songs"
    with running(library, *tiny(model_dir, vae_dir, tmp_path, 20_000), "--batch-size", 1) as server:
        for name in ("begun", "waiting", "unwanted"):
            server.submit(id=name, style=name)
        upload = server.post("/api/recordings", files={"file": ("a.wav", song_file.read_bytes())}).json()["id"]
        assert any(server.job("begun", 0.05)["stage"] == "codes" for _ in range(2000))
        server.delete("/api/jobs/unwanted")
        server.kill()
    with running(
        library, *tiny(model_dir, vae_dir, tmp_path), "--transcriber", adapter_dir, "--base-model", mert2_dir
    ) as server:
        states = [server.job(name, 100)["state"] for name in ("begun", "waiting", "unwanted")]
        assert states == ["done", "done", "cancelled"]
        assert server.job(upload, 100)["result"]["abc"]
        assert {song["id"]: song["style"] for song in server.get("/api/songs").json()} == {
            "begun": "begun",
            "waiting": "waiting",
        }


def test_a_job_fails_once_the_studio_has_died_three_times_during_it(model_dir, vae_dir, tmp_path):
    endless = GenerationConfig({"min_tokens": 3, "max_tokens": 3}, {"min_tokens": 20_000, "max_tokens": 20_000})
    pipe = YuE2Pipeline.from_pretrained(model_dir, vae=vae_dir, generation_config=endless, progress=False)
    library, orders = tmp_path / "songs", [Render(id=name, style="") for name in ("deadly", "waiting")]

    def wait_until_running(job):
        assert any(anyio.run(job.wait, 0.02).stage for _ in range(3000))

    for number, dies in enumerate([True, False, False, False, True, True]):
        with closing(Studio(pipe, library, "tiny", batch_size=1)) as studio:
            assert not studio.jobs.listed(ended=True) or studio.jobs["deadly"].is_open
            deadly, _ = map(studio.submit, orders)
            wait_until_running(deadly)
            if dies:  # The next start finds the jobs as a kill would leave them.
                library = tmp_path / str(number)
                shutil.copytree(studio.jobs.records, library / ".studio/jobs")
    with closing(Studio(pipe, library, "tiny", batch_size=1)) as studio:
        assert "died 3 times" in studio.jobs["deadly"].report().error
        wait_until_running(studio.jobs["waiting"])
        assert studio.submit(orders[0]).is_open


def test_a_failed_job_can_be_tried_again(studio, tmp_path):
    order = Render(id="song", style="", seed=1)
    studio.pipe.generation_config = GenerationConfig(*[{"min_tokens": 3, "max_tokens": 3}] * 2, 1)
    (tmp_path / ".studio").mkdir(exist_ok=True)
    studio.jobs.folders.write_text("in the way")
    assert "cannot write" in anyio.run(studio.submit(order).wait, 60).error
    studio.jobs.folders.unlink()
    assert anyio.run(studio.submit(order).wait, 60).result["song"] == "song"


@pytest.mark.slow
def test_ctrl_c_answers_those_who_wait_and_leaves_their_jobs_open(model_dir, vae_dir, tmp_path, capfd):
    with running(tmp_path / "songs", *tiny(model_dir, vae_dir, tmp_path, 20_000)) as server:
        server.submit(id="long", style="")
        with server.stream("GET", "/api/jobs/long/events") as events:
            server.process.send_signal(signal.SIGINT)
            assert events.read().startswith(b"data:")
        assert server.process.wait(60) == 130
    assert "Traceback" not in capfd.readouterr().err
    assert read_json(tmp_path / "songs/.studio/jobs/long.json")["state"] == "queued"


def test_a_song_whose_job_was_recorded_just_before_a_crash_enters_the_library_once(server, studio, tmp_path):
    name = server.result(style="")["song"]
    shutil.copytree(server.library / name, tmp_path / ".studio/work" / name)
    shutil.copytree(server.library / ".studio/jobs", tmp_path / ".studio/jobs")
    (tmp_path / ".studio/jobs/damaged.json").write_text("{")
    for _ in range(2):
        studio.jobs.resume()
    assert [song.id for song in studio.library.songs()] == [name]
