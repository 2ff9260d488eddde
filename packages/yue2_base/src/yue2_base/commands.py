"""What every command does alike: results on stdout, progress on stderr, a mistake in one line."""

import inspect
import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from yue2_base import InputError
from yue2_base.files import require_writable

LOG_INTERVAL_SECONDS = 30
OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory"  # Torch's CPU allocator has no error class.

type ProgressContext = AbstractContextManager[Callable[[float], None]]

Revision = Annotated[str | None, typer.Option(help="Branch, tag or commit of the model's repo.")]
Offline = Annotated[bool, typer.Option("--offline", help="Use only files that are already downloaded.")]
Device = Annotated[str, typer.Option(help="auto, cuda, cuda:N, mps or cpu.")]
Dtype = Annotated[Literal["bfloat16", "float16", "float32"], typer.Option(case_sensitive=False, help="The precision.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Quiet = Annotated[bool, typer.Option("--quiet", "--no-progress", help="Show no progress.")]


@dataclass
class Loading:
    """The options of a verb that loads one model, for `spread`."""

    revision: Revision = None
    offline: Offline = False
    device: Device = "auto"
    quiet: Quiet = False

    @property
    def options(self) -> dict[str, Any]:
        """As `from_pretrained` names them."""
        hub = {"revision": self.revision, "local_files_only": self.offline}
        return hub | {"device": self.device, "progress": not self.quiet}


def application(summary: str | None) -> typer.Typer:
    """Without a summary, it has no verbs: its one function is the command."""
    return typer.Typer(
        help=summary,
        callback=(lambda: None) if summary else None,  # Without one, a lone verb loses its name.
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the fields of each dataclass among a command's parameters as options of their own."""
    parameters = inspect.signature(command, eval_str=True).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in parameters if is_dataclass(each.annotation)}

    @wraps(command)
    def gathered(**options: Any) -> None:
        made = {
            name: kind(**{each.name: options.pop(each.name) for each in fields(kind)}) for name, kind in groups.items()
        }
        command(**options, **made)

    flat = [
        option.replace(kind=option.KEYWORD_ONLY)
        for each in parameters
        for option in (
            inspect.signature(groups[each.name], eval_str=True).parameters.values() if each.name in groups else [each]
        )
    ]
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in flat}
    return gathered


def run(app: typer.Typer, version: str) -> NoReturn:
    """Run a command and exit: with 2 and no traceback for a user's mistake, with 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, a pipe or file would get the local code page. A file's name need not be valid Unicode.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.argv[1:] == ["--version"]:
        print(version)
        sys.exit()
    logging.basicConfig(format="%(message)s", handlers=[_AboveTheBars()])
    try:
        status = app(args=None if sys.argv[1:] or not app.info.help else ["--help"], standalone_mode=False)
    except (InputError, OSError, typer.TyperException) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        status = 2
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        print(f"error: there is not enough memory for this: {describe(error):.200}", file=sys.stderr)
        status = 1
    sys.exit(status)


def describe(error: BaseException) -> str:
    """An error's cause in one line."""
    if isinstance(error, typer.TyperException):
        message = error.format_message()
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error) or type(error).__name__
    return " ".join(message.split())


def torchrun_rank() -> tuple[int, int]:
    """This process's rank, and how many there are. Other launchers set RANK too, without sharing our work."""
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "TORCHELASTIC_RUN_ID" in os.environ else (0, 1)


def print_result(result: Any) -> None:
    print(json.dumps(result, indent=2, ensure_ascii=False))


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse, before the work starts, an output file that cannot or should not be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file to write")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another name or pass --overwrite")
    require_writable(path.parent)


@contextmanager
def progress(
    stage: str, total: float | Callable[[], float] | None, unit: str, show: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a function that counts finished units. A terminal shows a bar; a log gets a line now and then."""
    if not show:
        yield lambda _: None
        return
    console = _console()
    start = logged = time.perf_counter()
    done = 0.0

    def status(goal: float | None) -> str:
        seconds = max(time.perf_counter() - start, 1e-9)
        count = f"{done:,.0f}/{goal:,.0f}" if goal else f"{done:,.0f}"
        return f"{stage}: {count} {unit} in {seconds:.1f} s ({done / seconds:,.2f} {unit}/s)"

    def advance(units: float) -> None:
        nonlocal done, logged
        done += units
        goal = total() if callable(total) else total
        bar.update(task, completed=done, total=goal, description=status(goal))
        if not console.is_interactive and time.perf_counter() - logged > LOG_INTERVAL_SECONDS:
            logged = time.perf_counter()
            console.print(status(goal))

    with Progress(
        BarColumn(24),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_interactive,
    ) as bar:
        task = bar.add_task(stage, total=None)
        yield advance
    if done:
        console.print(status(None))


@cache
def _console() -> Console:
    """One for all bars, so that they stack instead of drawing over each other."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _console().print(self.format(record))
