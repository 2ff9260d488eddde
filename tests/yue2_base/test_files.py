import os

import pytest
from hypothesis import given, strategies as st

from yue2_base import InputError, files

LYRICS = {
    "cp1252": "[Verse]\nDéjà vu, l’été s’en va — “bientôt”\n",
    "latin-1": "[Coro]\nCorazón, mañana será\n",
    "gb18030": "[Verse]\n河水绕过旧桥边\n灯火照着小渔船\n",
    "big5": "[Verse]\n河水繞過舊橋邊\n燈火照著小漁船\n",
    "cp932": "[Verse]\nさくら さくら 野山も里も\n",
    "cp949": "[Verse]\n아리랑 아리랑 아라리요\n",
    "cp1251": "[Verse]\nВо поле берёза стояла\nВо поле кудрявая\n",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("legacy", LYRICS)
def test_text_is_the_same_however_it_was_saved(tmp_path, legacy, line_end):
    for encoding in (legacy, "utf-8", "utf-8-sig", "utf-16", "utf-32"):
        (tmp_path / "a.txt").write_bytes(LYRICS[legacy].replace("\n", line_end).encode(encoding))
        assert files.read_text(tmp_path / "a.txt") == LYRICS[legacy], encoding


@given(st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"]) | st.sampled_from("\n +-~{}")))
def test_utf8_is_never_taken_for_something_else(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "utf8.txt"
    files.write_text(path, text)
    assert files.read_text(path) == text


def test_a_binary_file_is_not_text(tmp_path):
    (tmp_path / "lyrics.docx").write_bytes(b"PK\x03\x04" + bytes(range(256)) * 4)
    with pytest.raises(InputError, match="not a text file"):
        files.read_text(tmp_path / "lyrics.docx")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="too large"):
        files.read_text(tmp_path / "a.txt")


@pytest.mark.parametrize(("text", "cause"), [('{\n"a": }', "line 2"), ("[1]", "object"), ("[" * 10**5, "not valid")])
def test_bad_json_names_the_file_and_the_cause(text, cause):
    with pytest.raises(InputError, match=f"a.json.*{cause}"):
        files.parse_json(text, "a.json")


def test_what_a_killed_command_left_is_cleared_but_not_what_another_is_writing(tmp_path):
    old, new, own = (tmp_path / f".{name}.partial" for name in ("0" * 16, "1" * 16, "mine"))
    for path in (old, new, own):
        path.touch()
    for path in (old, own):
        os.utime(path, (0, 0))
    files.require_writable(tmp_path)
    assert set(tmp_path.iterdir()) == {new, own}
