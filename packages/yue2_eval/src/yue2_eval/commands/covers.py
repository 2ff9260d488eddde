from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from yue2_base import commands
from yue2_eval.commands.options import RESULTS, Output
from yue2_eval.results import ResultFolder


def covers(
    queries: Annotated[Path, Argument(help="A table of the covers: embedding, work, source, and optionally system.")],
    gallery: Annotated[Path, Argument(help="A table of the recordings to search: embedding, work, and optionally id.")],
    distance: Annotated[
        Literal["bpwr", "cosine"] | None,
        Option(case_sensitive=False, help="[default: bpwr for segments (CLEWS), cosine for vectors (Discogs-VINet)]"),
    ] = None,
    device: commands.Device = "auto",
    output: Output = RESULTS,
    quiet: commands.Quiet = False,
) -> None:
    """Measure how well each cover finds the other recordings of its work.

    An embedding is a .npy, .safetensors or torch file, named from its table's folder. A source is the id or the file
    of the gallery's recording that was covered; it is left out of that cover's search.
    """
    from yue2_eval.retrieval.study import CoverStudy

    results = ResultFolder(output, not quiet)
    device = results.device(device)
    study = CoverStudy(queries, gallery, distance, not quiet)
    study.fill(results, device)
    results.publish("covers", lambda: study.gather(results))
