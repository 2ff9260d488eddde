from pathlib import Path

import pytest

from yue2 import SongRequest, create_job
from yue2.storage import verify_result
from yue2.workflows.output_directory import generate_in_directory


def generate(pipe, output, seed=1):
    job = create_job(SongRequest("folk", "la la", seed=seed), pipe.generation_config)
    return Path(generate_in_directory(pipe._engine, job, output, has_explicit_id=True, resume=False)["output"])


def test_a_score_edited_while_its_song_is_made_is_kept(pipe, tmp_path, caplog):
    def edit(*_):
        (tmp_path / "song/score.abc").write_text("my edit")

    with pipe.model.code_head.register_forward_hook(edit):
        directory = generate(pipe, tmp_path)
    assert [path.read_text() for path in directory.glob("edited-*.abc")] == ["my edit"]
    assert "--abc-file" in caplog.text
    assert verify_result(directory)


def test_a_run_stopped_before_its_first_stage_leaves_its_id_free(pipe, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pipe.model.score_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(pipe, tmp_path)
    assert verify_result(generate(pipe, tmp_path, seed=2))
