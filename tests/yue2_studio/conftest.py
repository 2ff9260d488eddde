import pytest

from tests.singable.conftest import bart_dir, lyricist_dir  # noqa: F401
from tests.yue2_studio.serving import running, tiny


@pytest.fixture(scope="package")
def server(model_dir, vae_dir, adapter_dir, mert2_dir, lyricist_dir, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("studio")
    others = ["--transcriber", adapter_dir, "--base-model", mert2_dir, "--lyricist", lyricist_dir]
    with running(folder / "songs", *tiny(model_dir, vae_dir, folder), *others, "--batch-size", 2) as server:
        yield server


@pytest.fixture(scope="package")
def nano(tmp_path_factory):
    with running(tmp_path_factory.mktemp("songs"), "--model", "nano", "--preset", "draft", "--no-int8") as server:
        yield server
