"""Running a command over files and folders of recordings: which are left to do, and what became of each."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typer import Exit

from yue2_base import InputError, commands
from yue2_base.files import RECORDING_SUFFIXES, file_record, recordings_below, require_writable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    source: Path
    target: Path
    origin: dict[str, Any]  # The recording's digest, the model and the settings. It is stored with the result.


class FolderRun:
    """Each recording's result goes below `output`, under its own name with `suffix`. Torchrun's ranks share them."""

    def __init__(self, inputs: Sequence[Path], output: Path, suffix: str, loading: commands.Loading) -> None:
        self.loading, (rank, self.ranks) = loading, commands.torchrun_rank()
        logger.setLevel(logging.WARNING if loading.quiet else logging.INFO)
        share = list(_named(inputs).items())[rank :: self.ranks]
        self.targets = {source: output / f"{name}{suffix}" for source, name in share}
        self.is_alone = len(inputs) == 1 and not inputs[0].is_dir()
        self.rows: dict[Path, dict[str, Any]] = {}
        if self.is_alone:  # Before gigabytes of weights are fetched.
            from yue2_base.audio import read_blocks

            next(read_blocks(inputs[0], 48_000))
        require_writable(output)

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`, with this rank's card."""
        from yue2_base.devices import rank_device

        return self.loading.options | {"device": rank_device(self.loading.device, self.ranks)}

    def pending(self, settings: dict[str, Any], stored: Callable[[Path], object], overwrite: bool) -> list[Item]:
        """Those without a result. `stored` reads a result's origin; one of another origin is not replaced unasked."""
        self._stored, self._overwrite, items = stored, overwrite, []
        show = not (self.loading.quiet or self.is_alone)
        with commands.progress("check", len(self.targets), "recordings", show) as advance:
            for source, target in self.targets.items():
                try:
                    item = Item(source, target, {"audio": file_record(source)["sha256"], **settings})
                    if self.is_due(item):
                        items.append(item)
                except OSError as error:
                    self.fail(source, error)
                advance(1)
        return items

    def is_due(self, item: Item) -> bool:
        """If not, it counts as skipped or failed. Ask again before writing: another command may have been faster."""
        if self._overwrite or not item.target.exists():
            return True
        if self._stored(item.target) == item.origin:
            self.rows[item.source] = {"status": "skipped", "output": str(item.target)}
        else:
            cause = f"{item.target} exists, but was not made from {item.source} with this model and these settings"
            self.fail(item.source, InputError(f"{cause}; choose another --output or pass --overwrite"))
        return False

    def done(self, item: Item, **facts: Any) -> None:
        self.rows[item.source] = {"status": "complete", "output": str(item.target), **facts}
        if not self.is_alone:
            logger.info(f"{len(self.rows)} of {len(self.targets)}: {item.source}")

    def fail(self, source: Path, error: Exception) -> None:
        """Report it and go on, unless it is the only one."""
        if self.is_alone:
            raise error
        reason = commands.describe(error)
        logger.error(f"error: {reason}" if str(source) in reason else f"error: {source}: {reason}")
        self.rows[source] = {"status": "failed", "reason": reason}

    def finish(self) -> None:
        """Print the report. The exit status is 1 if any failed, but not under torchrun, which would stop the rest."""
        counts = Counter(row["status"] for row in self.rows.values())
        results = [{"input": str(source), **self.rows[source]} for source in self.targets]
        commands.print_result({name: counts[name] for name in ("complete", "skipped", "failed")} | {"results": results})
        if counts["failed"] and self.ranks == 1:
            raise Exit(1)


def _named(inputs: Sequence[Path]) -> dict[Path, Path]:
    """Each recording → its path below the folder given, without its suffix unless that tells it from another."""
    found: dict[Path, Path] = {}
    for given in inputs:
        if not given.exists():
            raise InputError(f"there is no file or folder {given}")
        if not given.is_dir():
            found[given] = Path(given.name)
        elif below := sorted(path for path in recordings_below(given) if not _is_preview(path)):
            top = Path(given.resolve().name if len(inputs) > 1 else "")
            found |= {source: top / source.relative_to(given) for source in below}
        else:
            raise InputError(f"{given} holds no recordings: no name ends in {', '.join(RECORDING_SUFFIXES)}")
    # On macOS and Windows, names that differ only in case are one.
    stems = Counter(str(name.with_suffix("")).casefold() for name in found.values())
    stems.update({str(folder).casefold() for name in found.values() for folder in name.parents})
    owners: dict[Path, Path] = {}
    taken: Counter[str] = Counter()
    for source, name in found.items():
        if (owner := owners.setdefault(name, source)) != source:
            raise InputError(f"{owner} and {source} would get the same name; give the folder that holds both")
        is_shared = stems[str(name.with_suffix("")).casefold()] > 1
        stem = f"{name.stem}-{name.suffix[1:]}" if is_shared else name.stem.rstrip(". ") or "_"
        taken[key := str(name.with_name(stem)).casefold()] += 1
        found[source] = name.with_name(stem if taken[key] == 1 else f"{stem}-{taken[key]}")
    return found


def _is_preview(path: Path) -> bool:
    """An earlier run's output may lie among the recordings."""
    return path.name == "score.flac" and path.with_name("result.json").exists()
