import numpy as np
import pytest

from tests.yue2.test_controls import LYRICS, SCORE
from yue2 import (
    BatchError,
    GenerationConfig,
    ScoreControls,
    SongRequest,
    SongResult,
    YuE2Pipeline,
    create_edit_job,
    create_job,
)
from yue2.workflows.output_directory import generate_in_directory
from yue2_base import InputError
from yue2_score import ScoreError

HOP = 1920


@pytest.fixture(scope="module")
def folder(pipe, tmp_path_factory):
    song = pipe("folk", LYRICS, abc=SCORE.to_abc(), semantic_sampling={"min_tokens": 100, "max_tokens": 100})
    song.save_artifacts(folder := tmp_path_factory.mktemp("song"))
    return folder


@pytest.fixture(scope="module")
def song(folder):
    return SongResult.load(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_song_loads_back_and_saves_as_the_same_files(song, folder, tmp_path):
    song.save_artifacts(tmp_path)
    assert contents(tmp_path) == contents(folder)
    (tmp_path / "latent.npy").write_bytes(b"other")
    with pytest.raises(InputError, match=r"latent\.npy is missing or has changed"):
        SongResult.load(tmp_path)


def test_a_users_own_file_in_the_folder_may_change(song, tmp_path):
    (tmp_path / "notes.txt").write_text("slower?")
    song.save_artifacts(tmp_path)
    (tmp_path / "notes.txt").unlink()
    assert SongResult.load(tmp_path).request == song.request


def test_outside_a_retake_and_its_cross_fades_nothing_changes(pipe, song):
    new = pipe.retake(song, 1.6, 2.2)
    old_codes, codes = song.semantic.tokens, new.semantic.tokens
    assert (codes[:40], codes[55:]) == (old_codes[:40], old_codes[55:])
    assert codes[40:55] != old_codes[40:55]
    assert np.flatnonzero((new.latents != song.latents).any(1)).tolist() == list(range(28, 67))
    changed = np.flatnonzero((new.audio != song.audio).any(1))
    assert 12 * HOP <= changed[0] < 28 * HOP
    assert 67 * HOP < changed[-1] < 83 * HOP
    np.testing.assert_allclose(new.audio, pipe.decode(new.latents), atol=1e-4)  # So no join can click.
    assert (new.parent["identity"], new.parent["operation"]) == (song.request_identity, "retake")


@pytest.mark.parametrize("span", [(0, 0.4), (3.6, 4)])
def test_a_retake_may_touch_either_end(pipe, song, span):
    new = pipe.retake(song, *span)
    assert new.audio.shape == song.audio.shape
    np.testing.assert_allclose(new.audio, pipe.decode(new.latents), atol=1e-4)


def test_an_extension_keeps_the_score_the_codes_and_the_sound(pipe, song):
    new = pipe.extend(song, "[Bridge]\nfive")
    assert new.abc.startswith(song.abc + "% bridge\n")
    assert new.request.lyrics == LYRICS + "\n[Bridge]\nfive"
    assert new.semantic.tokens[:75] == song.semantic.tokens[:75]
    assert len(new.semantic.tokens) == len(new.latents) > 100
    np.testing.assert_array_equal(new.audio[: 47 * HOP], song.audio[: 47 * HOP])
    np.testing.assert_allclose(new.audio, pipe.decode(new.latents), atol=1e-4)


def test_codes_go_on_from_kept_ones_as_they_would_have(make_pipe):
    pipe, greedy = make_pipe(), {"temperature": 0, "min_tokens": 30, "max_tokens": 30}
    song = pipe("folk", "la", cot="off", cfg_scale=2, semantic_sampling=greedy)
    pipe.generation_config = pipe.generation_config.with_sampling(None, greedy)
    assert pipe.retake(song, 0.4, 0.8).semantic.tokens == song.semantic.tokens


def test_an_edit_is_the_song_of_the_changed_request(pipe, song):
    new = pipe.edit(song, style="jazz", key="D")
    np.testing.assert_array_equal(new.audio, pipe("jazz", LYRICS, abc=SCORE.transpose(2).to_abc()).audio)
    assert pipe.edit(song, abc=SCORE.melody_only().to_abc()).request.cot == "melody"


def test_an_edit_keeps_a_plan_that_is_no_legal_score(pipe):
    song = pipe("folk", "la")
    assert pipe.edit(song, style="jazz").semantic.plan.abc_ids == song.semantic.plan.abc_ids
    for changes in ({"key": "D"}, {"abc": song.abc + "?"}):
        with pytest.raises(ScoreError):
            pipe.edit(song, **changes)


def test_a_span_outside_the_song_and_another_models_song_are_refused(pipe, song):
    for span in [(3, 9), (2, 1), (-1, 1), (float("nan"), 1)]:
        with pytest.raises(InputError, match=r"within the song's 4\.0 s"):
            pipe.retake(song, *span)
    with pytest.raises(InputError, match="another model"):
        YuE2Pipeline.from_pretrained("nano", progress=False).extend(song)


def test_a_directed_song_is_found_again_by_resume_and_no_other(pipe, song, tmp_path):
    def generate_song(**controls):
        job = create_job(song.request, pipe.generation_config, ScoreControls(**controls))
        return generate_in_directory(pipe._engine, job, tmp_path, has_explicit_id=False, resume=True)

    first = generate_song(instrumental=True)
    assert (generate_song(instrumental=True)["output"], generate_song(instrumental=True)["resumed"]) == (
        first["output"],
        True,
    )
    assert generate_song(key="D")["output"] != first["output"]


def test_a_length_sets_the_budget_and_an_edit_does_not_pad_a_short_song(pipe, song):
    job = create_job(song.request, GenerationConfig(), ScoreControls(seconds=500))
    assert job.generation.semantic.max_tokens > 500 * 25
    assert create_edit_job(song, GenerationConfig(), {}).generation.semantic.min_tokens < len(song.latents)


def test_a_performance_that_misses_its_length_says_so(pipe, caplog):
    song = pipe("folk", "", abc=SCORE.to_abc(), seconds=4)
    assert f"played for {len(song.latents) / 25:.1f} s, not 4" in caplog.text


def test_one_request_that_is_too_long_leaves_the_rest_of_its_batch(pipe):
    with pytest.raises(BatchError) as raised:
        pipe.batch([SongRequest("folk", "la"), SongRequest("folk", "la " * 30_000)])
    assert [type(each) for each in raised.value.outcomes] == [SongResult, InputError]


def test_any_function_can_choose_among_candidates(pipe):
    choice = pipe.best_of(3, "folk", "la", seed=5, judges=lambda song: -abs(song.request.seed - 6))
    assert (choice.index, choice.scores) == (1, [{"judge": -1}, {"judge": 0}, {"judge": -1}])
    np.testing.assert_allclose(choice.best.audio, pipe("folk", "la", seed=6).audio, atol=1e-5)
    with pytest.raises(InputError, match="no judge 'taste'"):
        pipe.best_of(2, "folk", "la", judges=["taste"])
