import json

import pytest

from tests.manual import follow

pytestmark = pytest.mark.slow

BRIEFLY = {"^yue2-studio .*": r"\g<0> --stdio"}  # With no agent on its input, it starts and then ends.


def test_the_readmes_command_serves(tmp_path):
    (started,) = follow("packages/yue2_studio/README.md", tmp_path, BRIEFLY).commands
    assert (tmp_path / "runs/default/.studio/address").read_text() in started.stderr


def test_the_manuals_calls_make_a_song_and_hear_it(nano, tmp_path):
    _, made, _, heard = follow("docs/studio.md", tmp_path, BRIEFLY | {"localhost:7820": nano.address}).commands
    assert json.loads(made.stdout)["result"]["song"] == "tide"
    assert (tmp_path / "tide.flac").read_bytes() == (nano.library / "tide/audio.flac").read_bytes()
    assert "V: Vocal" in json.loads(heard.stdout)["result"]["abc"]
