"""Tables in and out: CSV as spreadsheets save it, or JSON lines."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yue2_base import InputError
from yue2_base.files import parse_json, read_text, write_text

DELIMITERS = ",;\t"
TITLE_ROWS = 20  # The header is looked for this far down.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Row:
    """Cells by `column_name`. Empty ones are left out."""

    cells: Mapping[str, Any]
    place: str  # The file and the line, for messages.
    decimal_comma: bool = False

    def text(self, column: str, default: str | None = None) -> str:
        if column not in self.cells and default is None:
            raise InputError(f"{self.place}: {column} is empty")
        return str(self.cells.get(column, default))

    def number(self, column: str) -> float:
        """A finite number. "8.4%" is 0.084."""
        text = self.text(column)
        digits = text.removesuffix("%").replace("−", "-")
        if self.decimal_comma or not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", digits):  # 1,234 could be either.
            digits = digits.replace(",", ".")
        try:
            value = float(digits) / (100 if text.endswith("%") else 1)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{self.place}: {column} must be a number such as 1.234, not {text!r:.40}")
        return value


def column_name(heading: str) -> str:
    """ "SongBench Avg " → "songbench_avg"."""
    return "_".join(re.findall(r"[^\W_]+", heading.casefold()))


def read_table(path: Path, *needed: str | Sequence[str]) -> list[Row]:
    """The rows below the header, which is the first row that has the `needed` columns (of a sequence, any one)."""
    choices = [[column] if isinstance(column, str) else column for column in needed]
    text = read_text(path).replace("\0", "")  # Fixed-width exports pad with it, and no path may hold it.
    rows = _json_rows(text, path) if text.lstrip().startswith("{") else _csv_rows(text, path, choices)
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _json_rows(text: str, path: Path) -> list[Row]:
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    objects = [(place, parse_json(line, place).items()) for place, line in lines]
    return [
        Row({column_name(k): v for k, v in cells if v not in (None, "") and v == v}, place) for place, cells in objects
    ]


def _csv_rows(text: str, path: Path, choices: list[Sequence[str]]) -> list[Row]:
    """The delimiter is the one under which the needed columns appear, and with the most others."""
    headers = []
    for delimiter in DELIMITERS:
        for index, line in enumerate(text.split("\n", TITLE_ROWS)[:TITLE_ROWS]):
            names = [column_name(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            if all(set(choice) & set(names) for choice in choices):
                headers.append((names, index, delimiter))
                break
    if not headers:
        wanted = ", ".join(choice[0] for choice in choices)
        raise InputError(f"{path} must be CSV or JSON lines, with a header that has these columns: {wanted}")
    header, index, delimiter = max(headers, key=lambda found: len(found[0]))
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}")
    reader, rows = csv.reader(io.StringIO(text).readlines()[index + 1 :], delimiter=delimiter, strict=True), []
    try:
        for cells in reader:
            place, cells = f"{path}, line {index + 1 + reader.line_num}", [_unguarded(cell.strip()) for cell in cells]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{place} has more cells than the header; put quotes around text that holds {delimiter!r}"
                )
            if any(cells) and list(map(column_name, cells)) != header:  # Joined files repeat their header.
                rows.append(
                    Row({k: v for k, v in zip(header, cells, strict=False) if k and v}, place, delimiter == ";")
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {index + 1 + reader.line_num}: {error}") from None
    return rows


def columns_of(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """With the mark by which Excel knows UTF-8."""
    text = io.StringIO()
    writer, columns = csv.writer(text), columns_of(rows)
    writer.writerows(map(_guarded, cells) for cells in [columns, *(map(row.get, columns) for row in rows)])
    write_text(path, "\ufeff" + text.getvalue())


def _guarded(value: Any) -> Any:
    """A spreadsheet would run such text as a formula."""
    return f"'{value}" if isinstance(value, str | Path) and str(value).lstrip(" ").startswith(FORMULA_STARTS) else value


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell
