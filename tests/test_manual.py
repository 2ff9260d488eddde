"""The pages that belong to no one package. Each package's tests follow its own."""

import json
import tarfile

import pytest

from tests.manual import follow
from tests.support import ROOT, assert_refused, read_json, run
from yue2.storage import verify_result
from yue2_score import Score

pytestmark = pytest.mark.slow


def test_the_readme_makes_a_song_offline(tmp_path):
    changes = {"^pytest$": "true", '3B"': '3B", preset="draft"'}
    first = follow("README.md", tmp_path, changes).commands[0]
    folder = (tmp_path / json.loads(first.stdout)["audio"]).parent
    result = verify_result(folder)
    assert result["truncated"] == {"abc": False, "semantic": False}
    assert 10 < result["audio_seconds"] < 32
    assert not Score.from_abc(read_json(folder / "plan.json")["abc"]).report
    assert (tmp_path / "morning.flac").is_file()
    assert_refused(run("yue2", "generate", "--offline", cwd=folder), "nano needs no download")


def test_the_release_steps_build_a_package(tmp_path):
    (tmp_path / "packages").symlink_to(ROOT / "packages")
    follow("docs/releasing.md", tmp_path, {"-m build": "-m build --no-isolation"})
    (sdist,) = tmp_path.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("/LICENSE") for name in archive.getnames())
    assert list(tmp_path.glob("dist/yue2_score-*.whl"))
