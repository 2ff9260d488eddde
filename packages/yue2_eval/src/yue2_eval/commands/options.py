"""The options that several verbs share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from yue2_base.commands import Device, Offline

RESULTS = Path("results")

Output = Annotated[Path, Option(help="The folder of results. All verbs can share one.")]
Prompts = Annotated[Path | None, Option(help="CSV or JSON lines with each song's id, style and lyrics.")]


@dataclass(frozen=True)
class Models:
    transcriber: Annotated[
        str, Option(help="sheetsage2, nano, pitch (melody only), or a SheetSage2 folder or Hub repo.")
    ] = "sheetsage2"
    base_model: Annotated[str | None, Option(help="The transcriber's parent.  [default: the one that it names]")] = None
    offline: Offline = False
    device: Device = "auto"

    def options(self, quiet: bool) -> dict[str, Any]:
        """For `transcribers.named`."""
        return {"base_model": self.base_model, "local_files_only": self.offline, "progress": not quiet}


DEFAULT_MODELS = Models()
