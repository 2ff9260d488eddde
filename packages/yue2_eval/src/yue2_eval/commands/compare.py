from pathlib import Path
from typing import Annotated

from typer import Argument

from yue2_base import InputError
from yue2_base.commands import Quiet
from yue2_base.files import read_json
from yue2_base.tables import read_table
from yue2_eval import indices, systems
from yue2_eval.commands.options import Output
from yue2_eval.indices import Metrics
from yue2_eval.results import Result, ResultFolder


def compare(
    inputs: Annotated[
        list[Path] | None, Argument(help="Result folders of `songs`, or CSV files with a row for each system.")
    ] = None,
    output: Output = Path("comparison"),
    quiet: Quiet = False,
) -> None:
    """Put systems beside the published ones: their indices, the Pareto front and the plot."""
    found: dict[str, Metrics] = {}
    problems: dict[str, str] = {}
    coverage: dict[str, list[int]] = {}
    measures = {}
    for path in inputs or []:
        if path.is_dir():
            stored = read_json(path / "songs.json")
            scored = stored["summary"]
            coverage |= scored["coverage"]
            measures[scored["name"]] = scored["measures"]
            problems |= {f"{path}: {song}": problem for song, problem in stored["problems"].items()}
            if not scored["systems"]:
                raise InputError(f"{path} has no judge's scores to compare")
        for name, means in scored["systems"].items() if path.is_dir() else _listed(path):
            if name in found:
                raise InputError(f"{path}: two systems are named {name}; `yue2-eval songs --name` renames one")
            found[name] = means
    table = systems.comparison(found, coverage)
    summary = {
        "indices": {name: indices.evaluate(means) for name, means in (found or indices.published()).items()},
        "front": [row["system"] for row in table.rows if row["front"]],
        "measures": measures,
    }
    tables = [table, *([systems.sources(measures)] if measures else [])]
    ResultFolder(output, not quiet).publish("compare", lambda: Result(summary, tables, problems))


def _listed(path: Path) -> list[tuple[str, Metrics]]:
    metrics = list(indices.published()["YuE2"])
    return [
        (row.text("system", row.cells.get("model")), {name: row.number(name) for name in metrics if name in row.cells})
        for row in read_table(path, ("system", "model"), metrics)
    ]
