import csv

import pytest
from hypothesis import given, strategies as st

from yue2_base import InputError
from yue2_base.tables import read_table, write_csv

GERMAN = 'sep=;\r\nID;SongBench Avg;Lyrics\r\n歌;6,5;"la, la\r\nna"\r\n;;\r\nb;7;\r\n'
TABBED = 'My scores\n\n Id \tSongBench-Avg\tlyrics\t\n歌\t 6.5\t"la, la\nna"\t\nb\t7'
JSON = '{"id": "歌", "SongBench_Avg": 6.5, "lyrics": "la, la\\nna"}\n\n{"id": "b", "songbench_avg": 7}'
SAVED = {
    "plain": 'id,songbench_avg,lyrics\n歌,6.5,"la, la\nna"\nb,7,\n'.encode(),
    "Excel in Germany": GERMAN.encode("utf-8-sig"),
    "Unicode text": TABBED.encode("utf-16"),
    "JSON lines": JSON.encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "a.csv").write_bytes(SAVED[form])
    rows = read_table(tmp_path / "a.csv", "id")
    found = [(row.text("id"), row.number("songbench_avg"), row.text("lyrics", "")) for row in rows]
    assert found == [("歌", 6.5, "la, la\nna"), ("b", 7, "")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,per\na,1", "these columns: id"),
        ("id,per\n", "no rows"),
        ("id,per,PER\na,1,2", "two columns named per"),
        ("id,per\na,1,5", "line 2 has more cells"),
        ('id,per\na,"1,234"', "line 2: per must be a number"),
        ("id,per\n\na,n/a", "line 3: per must be a number"),
        ("id,per\na,nan", "must be a number"),
        ('id,per\n"a,1\nb,2', "line 3"),
    ],
)
def test_a_table_that_is_broken_or_ambiguous_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        [row.number("per") for row in read_table(tmp_path / "a.csv", "id")]


def test_a_percentage_is_a_fraction(tmp_path):
    (tmp_path / "a.csv").write_text("id;per\na;8,44 %")
    assert read_table(tmp_path / "a.csv", "id")[0].number("per") == pytest.approx(0.0844)


def test_what_is_written_reads_back_and_holds_no_formula(tmp_path):
    texts = st.text('=+-@,;"\n a歌', min_size=1).map(str.strip).filter(bool)

    @given(st.lists(st.tuples(texts, st.floats(allow_nan=False, allow_infinity=False)), min_size=1))
    def check(rows):
        write_csv(tmp_path / "a.csv", [{"id": text, "value": value} for text, value in rows])
        assert [(row.text("id"), row.number("value")) for row in read_table(tmp_path / "a.csv", "id")] == rows
        with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
            assert not any(row["id"].startswith(tuple("=+-@")) for row in csv.DictReader(file))

    check()
