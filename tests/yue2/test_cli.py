import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support import YUE2, assert_refused, assert_within, command_line, read_json, run, stand_in_hub
from yue2 import SymbolicPlan
from yue2.cli.options import LyricsOptions
from yue2.storage import verify_result
from yue2_base.audio import read_audio

SHORT = {"abc": {"min_tokens": 8, "max_tokens": 14}, "semantic": {"min_tokens": 10, "max_tokens": 19}, "ode_steps": 8}
SONG = ("--style", "folk", "--lyrics", "la la")
COVER = YUE2.facts["songs"]["cover"]


@pytest.fixture
def flags(model_dir, vae_dir, tmp_path):
    (tmp_path / "short.json").write_text(json.dumps(SHORT))
    return "--model", model_dir, "--vae", vae_dir, "--config", "short.json", "--dtype", "float32", "--device", "cpu"


@pytest.fixture
def yue2(flags, tmp_path):
    return lambda verb, *arguments, **options: run("yue2", verb, *flags, *arguments, cwd=tmp_path, **options)


def printed(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_files_from_windows_give_the_reference_song(yue2, tmp_path):
    request = COVER["request"]
    (tmp_path / "我的 songs").mkdir()
    texts = {"lyrics.txt": request["lyrics"], "我的 songs/tune.abc": request["abc"]}
    texts["我的 songs/r.json"] = json.dumps(
        {"tags": request["style"], "abc_path": "tune.abc", "seed": 1, "cfg_scale": request["cfg_scale"], "lang": "zh"},
        indent=1,
        ensure_ascii=False,
    )
    for (name, text), encoding in zip(texts.items(), ["gb18030", "utf-16", "utf-8-sig"], strict=True):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    arguments = ["--request", "我的 songs/r.json", "--lyrics-file", "lyrics.txt", "--seed", request["seed"]]
    result = yue2("generate", *arguments, "--cot", "Melody")
    folder = tmp_path / "runs/default/song"
    assert tmp_path / printed(result)["output"] == folder
    assert all(rate in result.stderr for rate in ("MB/s", "tokens/s", "evaluations/s", "seconds/s"))
    assert set(contents(folder)) == {*verify_result(folder)["artifacts"], "result.json"}
    assert_within(read_audio(folder / "audio.flac", 48_000).T[::7], YUE2.arrays["songs.cover.audio_strided"], 3e-4)


def test_nothing_is_overwritten_and_resume_finds_the_same_song(yue2, tmp_path):
    first = yue2("generate", "--quiet")
    truncations = sum(printed(first)["truncated"].values())
    assert len(first.stderr.splitlines()) == first.stderr.count("cut short") == truncations > 0
    folder = tmp_path / printed(first)["output"]
    before = contents(folder)
    assert folder.name == "first_song"
    assert printed(yue2("generate", "--seed", 2))["output"].endswith("first_song-2")
    assert_refused(yue2("generate", "--id", "first_song"), "not empty", "--resume")
    assert_refused(yue2("generate", "--id", "first_song", "--seed", 3, "--resume", "--quiet"), "different seed")
    resumed = printed(yue2("generate", "--seed", 2, "--resume", "--budget", 8))
    assert resumed["resumed"]
    assert resumed["output"].endswith("first_song-2")
    assert contents(folder) == before


def test_a_line_break_can_be_typed_in_the_lyrics(yue2, tmp_path):
    made = printed(yue2("generate", "--style", "folk", "--lyrics", r"[Verse]\nla", "--stage", "plan"))
    assert SymbolicPlan.load(tmp_path / made["output"]).request.lyrics == "[Verse]\nla"


def test_what_cannot_be_seen_in_a_lyrics_file_does_not_reach_the_model(tmp_path):
    (tmp_path / "words.txt").write_text("\n[Verse] \nla\xa0la\t\n \n[Chorus]\nna\n\n  \n", "utf-8")
    assert LyricsOptions(lyrics_file=tmp_path / "words.txt").read_lyrics() == "[Verse]\nla la\n\n[Chorus]\nna\n"


def test_a_plan_is_performed_later_without_being_written_again(yue2, tmp_path):
    folder = tmp_path / printed(yue2("generate", *SONG, "--stage", "plan"))["output"]
    plan = SymbolicPlan.load(folder)
    assert not (folder / "result.json").exists()
    result = yue2("generate", *SONG, "--resume")
    assert "score:" not in result.stderr
    assert verify_result(folder)["timing"]["abc"] == plan.timing


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_an_interrupted_song_keeps_its_stages_and_resumes_to_the_same_audio(yue2, flags, make_pipe, tmp_path, how):
    (tmp_path / "short.json").write_text(json.dumps(SHORT | {"ode_steps": 300}))
    folder = tmp_path / "runs/default/song"
    line = command_line("yue2", "generate", *flags, *SONG, "--quiet")

    def hear_ctrl_c():  # A background job inherits deafness to it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as process:
        while not ((folder / "semantic.npy").exists() and "semantic" in read_json(folder / "unfinished.json")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        assert_refused(yue2("generate", *SONG, "--resume", "--quiet"), "another command")
        process.send_signal(getattr(signal, how))
        process.send_signal(signal.SIGCONT)
        stderr = process.communicate()[1]
    if how == "SIGINT":
        assert (process.returncode, "--resume" in stderr, "Traceback" in stderr) == (130, True, False)
    assert not (folder / "result.json").exists()
    resumed = yue2("generate", *SONG, "--resume")
    assert ("codes:" in resumed.stderr, "latents:" in resumed.stderr) == (False, True)
    assert set(contents(folder)) == {*verify_result(folder)["artifacts"], "result.json"}
    assert_within(np.load(folder / "latent.npy"), make_pipe(ode_steps=300)("folk", "la la").latents, 1e-4)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_leaves_no_half_file_and_costs_only_the_last_stage(yue2, tmp_path):
    import resource

    full = yue2("generate", *SONG, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    folder = tmp_path / "runs/default/song"
    assert full.returncode == 2
    assert "audio.flac" in full.stderr.splitlines()[-1]
    assert "Traceback" not in full.stderr
    assert not [name for name in contents(folder) if name.endswith((".flac", ".partial"))]
    assert read_json(folder / "failure.json")["status"] == "failed"
    assert "latents:" not in yue2("generate", *SONG, "--resume").stderr
    assert verify_result(folder)
    assert not (folder / "failure.json").exists()


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["--request", "typo.json"], ["typo.json", "'Lyric'", "did you mean 'lyrics'"]),
        (["--request", "absent.json"], ["absent.json"]),
        (["--config", "typo.json"], ["typo.json", "unknown key"]),
        (["--style", "folk"], ["needs lyrics"]),
        (["--style", "folk", "--lyrics", "1" * 25_000], ["exceeds the context length"]),
        (["--output", "typo.json/songs"], ["cannot write"]),
        (["--model", "./absent"], ["no checkpoint folder"]),
        (["--model", "."], ["no config.json"]),
        (["--seed", "seven"], ["--seed"]),
        (["--lyric", "la"], ["--lyrics"]),
        (["--style", "folk", "--lyrics", "My Song.TXT"], ["not a file"]),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_song_folder(yue2, tmp_path, arguments, causes):
    (tmp_path / "typo.json").write_text('{"style": "folk", "Lyric": "la"}')
    assert_refused(yue2("generate", *arguments, "--quiet"), *causes)
    assert not list(tmp_path.glob("runs/*/*"))


def test_a_batch_goes_on_after_a_failure_and_resumes(yue2, pipe, tmp_path):
    def write_batch(second_lyrics):
        rows = [{"id": "a", "lyrics": "la\u2028la"}, {"id": "b", "lyrics": second_lyrics}, {"id": "c", "lyrics": ""}]
        lines = [json.dumps(row | {"style": "folk"}, ensure_ascii=False) for row in rows]
        (tmp_path / "in.jsonl").write_text("\n\n".join(lines), "utf-8")

    write_batch("1" * 25_000)
    result, output = yue2("batch", "--input", "in.jsonl"), tmp_path / "runs/batch"
    report = read_json(output / "batch.json")
    assert (result.returncode, result.stdout, report["expected"], report["failed"]) == (1, "", 3, 1)
    assert [row["status"] for row in report["results"]] == ["complete", "failed", "complete"]
    assert "exceeds the context length" in read_json(output / "b/failure.json")["reason"]
    assert np.load(output / "c/semantic.npy").tolist() == pipe("folk", "").semantic.tokens
    before = contents(output / "a")
    write_batch("shorter")
    assert_refused(yue2("batch", "--input", "in.jsonl", "--quiet"), "--resume")
    assert yue2("batch", "--input", "in.jsonl", "--resume").returncode == 0
    report = read_json(output / "batch.json")
    assert report["complete"]
    assert all(verify_result(output / row["id"], row["identity"]) for row in report["results"])
    assert contents(output / "a") == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": "A", "style": "", "lyrics": ""}', "unique id"),
        ('{"style": "", "lyrics": ""}', "id"),
        ("[{}]", "no list"),
    ],
)
def test_a_bad_line_stops_a_batch_before_it_starts(yue2, tmp_path, line, cause):
    (tmp_path / "in.jsonl").write_text('{"id": "a", "style": "", "lyrics": ""}\n\n' + line)
    assert_refused(yue2("batch", "--input", "in.jsonl"), "line 3", cause)


@pytest.mark.slow
def test_repos_load_with_only_the_needed_files_and_then_offline(yue2, model_dir, vae_dir, tmp_path):
    repo = shutil.copytree(model_dir, tmp_path / "repo")
    (repo / "modeling_yue2.py").write_text("raise SystemExit")
    arguments = ("generate", *SONG, "--model", "m-a-p/YuE2-3B", "--vae", "legacy", "--quiet")
    with stand_in_hub({"m-a-p/YuE2-3B": repo, "m-a-p/YuE2-Vae-legacy": vae_dir}) as (address, fetched):
        env = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "cache")}
        assert_refused(yue2(*arguments, "--offline", env=env), "m-a-p/YuE2-3B", "not in the cache", "folder")
        assert_refused(yue2(*arguments, "--model", "no/such", env=env), "cannot download no/such", "folder")
        online = yue2(*arguments, env=env)
        assert "CC BY-NC 4.0" in online.stderr
        assert sorted(fetched) == ["config.json"] * 2 + ["model.safetensors"] * 2 + ["qwen.tiktoken"]
        offline = yue2(*arguments, "--offline", env=env)
        assert len(fetched) == 5
    unplugged = yue2(*arguments, env=env | {"HF_HUB_OFFLINE": "1"})
    assert "CC BY-NC" not in unplugged.stderr
    songs = {
        (tmp_path / printed(result)["output"] / "audio.flac").read_bytes() for result in (online, offline, unplugged)
    }
    assert len(songs) == 1


def test_doctor_reports_the_installation_and_the_weights(yue2, pipe, tmp_path):
    report = printed(yue2("doctor", "--verify-hashes", "--output", "report.json"))
    assert report == read_json(tmp_path / "report.json")
    assert report["dependencies_ready"]
    assert report["weights"] == {"model": pipe.weights["mot"], "vae": pipe.weights["vae"]}


def test_doctor_works_when_torch_is_broken(yue2, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    result = yue2("doctor", env={"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, json.loads(result.stdout)["versions"]["torch"]) == (1, None)
