from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yue2_base import commands
from yue2_eval.commands.options import RESULTS, Output
from yue2_eval.results import ResultFolder

Names = list[str] | None


def listening(
    ratings: Annotated[Path, Argument(help="A table with listener, song, system_a, system_b, and the answers.")],
    first: Annotated[Names, Option(help="A system to name first in its pairs. May be repeated.")] = None,
    average: Annotated[Names, Option(help="Pairs to average, like 'X vs Y, X vs Z'. May be repeated.")] = None,
    answers: Annotated[Names, Option(help="A column of answers. May be repeated.  [default: all]")] = None,
    one_way: Annotated[bool, Option("--one-way", help="Cluster by listener alone, not also by song.")] = False,
    output: Output = RESULTS,
    quiet: commands.Quiet = False,
) -> None:
    """Turn a pairwise listening test into preferences with clustered intervals.

    An answer is A, B, tie, unable or a system's name. Give each criterion a column, or name it in a column
    `criterion`. Rows marked yes in a column `check` test the listener: one who gets under four in five right loses that
    `batch`, or all their answers if there is no such column.
    """
    from yue2_eval.listening.ratings import read_ratings
    from yue2_eval.listening.study import summarize

    read, problems = read_ratings(ratings, answers or (), songs=not one_way)
    result = summarize(read, first or (), average or (), two_way=not one_way)
    ResultFolder(output, not quiet).publish("listening", lambda: replace(result, problems=problems | result.problems))
