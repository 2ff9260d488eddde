import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yue2_base import commands
from yue2_base.commands import Offline, Overwrite, Revision
from yue2_base.files import write_text
from yue2_eval import wildsongbench


def prompts(
    output: Annotated[Path, Argument(help="The JSON lines to write.")],
    candidates: Annotated[int, Option(min=1, help="Songs for each prompt. The paper has 2, and 8.")] = 2,
    source: Annotated[str, Option(help="The data set: a Hub repo, a folder or its manifest.")] = wildsongbench.REPO,
    revision: Revision = None,
    offline: Offline = False,
    overwrite: Overwrite = False,
) -> None:
    """Write WildSongBench's prompts and seeds as input for `yue2 batch`."""
    commands.check_output(output, overwrite)
    requests = wildsongbench.requests(source, candidates, revision=revision, local_files_only=offline)
    write_text(output, "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests))
    commands.print_result({"output": str(output), "prompts": len(requests) // candidates, "songs": len(requests)})
