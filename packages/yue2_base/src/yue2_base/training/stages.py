"""A package's training stages, for Python and as its `train` command."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option, Typer

from yue2_base import InputError, commands
from yue2_base.extras import require_extra
from yue2_base.files import read_text

if TYPE_CHECKING:
    from yue2_base.training.fitting import Run

OVERRIDES = "Any setting of the recipe can follow, as in --trainer.max_steps 500. --print_config lists them all."


@dataclass(frozen=True)
class Stage:
    """`task` and `prepare` are "module:name", so that nothing heavy is imported before it is needed.

    `prepare(source, folder)` lets the stage take recordings as well as prepared songs. It may also ask for `start`.
    """

    name: str
    summary: str
    task: str
    prepare: str | None = None

    def train(self, *arguments: Any, progress: bool = True, **options: Any) -> dict[str, Any]:
        """Train, and leave the model in `output`/model. It takes what `build` takes."""
        return self.build(*arguments, **options).fit(progress)

    def build(
        self,
        recipe: str | Path | Sequence[str | Path],
        data: str | Path | Sequence[str | Path],
        output: str | Path,
        start: str | Path | None = None,
        held_out: str | Path | None = None,
        resume: bool = False,
        settings: Mapping[str, Any] | Sequence[str] = (),
    ) -> Run:
        """The run, not yet started. `settings` override the recipe: {"trainer.max_steps": 9}."""
        package = self.task.partition(".")[0]
        require_extra("training", ["lightning", "jsonargparse", "tensorboard", "peft"], package, "train")
        import yaml

        merged = reduce(_laid_over, map(self._recipe, _listed(recipe)))
        from yue2_base.training import fitting

        run, sources = Path(output), {str(number): Path(path) for number, path in enumerate(_listed(data))}
        sources |= {"held_out": Path(held_out)} if held_out else {}
        folders = {name: path if self._takes(path) else run / "data" / name for name, path in sources.items()}

        def prepare() -> None:
            for name, source in sources.items():
                if folders[name] != source:
                    self._prepare(source, folders[name], start)

        trained_on = [folder for name, folder in folders.items() if name != "held_out"]
        given = {"data.folders": trained_on, "data.held_out": folders.get("held_out"), "model.start": start}
        arguments = [f"--config={yaml.safe_dump(merged)}", *flags({k: v for k, v in given.items() if v})]
        arguments += flags(settings) if isinstance(settings, Mapping) else settings
        return fitting.Run(resolve_name(self.task), arguments, run, resume, prepare)

    def recipes(self) -> dict[str, Path]:
        folder = Path(str(files(self.task.partition(".")[0]))) / "training" / "recipes" / self.name
        return {path.stem: path for path in sorted(folder.glob("*.yaml"))}

    def _recipe(self, name: str | Path) -> dict[str, Any]:
        import yaml

        path = self.recipes().get(str(name).lower(), Path(name))
        if not path.is_file():
            raise InputError(f"there is no recipe {name}; choose {' or '.join(self.recipes())}, or name a YAML file")
        try:
            settings = yaml.safe_load(read_text(path))
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {commands.describe(error)}") from None
        if not isinstance(settings, dict):
            raise InputError(f"{path} holds no settings; a recipe has sections such as model, data and trainer")
        # A section whose lines are all commented out is read as None.
        return {name: section for name, section in settings.items() if section is not None}

    def _takes(self, given: Path) -> bool:
        """Whether it goes to the trainer as it is."""
        from yue2_base.training.shards import is_prepared

        if not given.exists():
            raise InputError(f"there is no folder {given}")
        return is_prepared(given) or not self.prepare

    def _prepare(self, given: Path, folder: Path, start: str | Path | None) -> None:
        if commands.torchrun_rank()[1] > 1 or int(os.environ.get("SLURM_NTASKS", 1)) > 1:
            raise InputError(f"{given} is not prepared; with several ranks, run `prepare` first")
        if os.environ.get("LOCAL_RANK", "0") == "0":  # Lightning starts its other processes after this one is done.
            prepare = resolve_name(str(self.prepare))
            prepare(given, folder, **({"start": start} if "start" in inspect.signature(prepare).parameters else {}))


def add_train_command(app: Typer, summary: str, stages: Sequence[Stage]) -> None:
    """`train STAGE`."""
    group = commands.application(summary)
    app.add_typer(group, name="train")
    for stage in stages:
        options = {"allow_extra_args": True, "ignore_unknown_options": True}
        group.command(stage.name, help=stage.summary, epilog=OVERRIDES, context_settings=options)(_command(stage))


def _command(stage: Stage) -> Callable[..., None]:
    recipes = ", ".join(stage.recipes())

    def train(
        context: Context,
        recipe: Annotated[list[str], Option(metavar="NAME", help=f"{recipes} or a YAML file. Later ones override.")],
        data: Annotated[list[Path] | None, Option(metavar="FOLDER", help="Songs to learn. Repeat it to mix.")] = None,
        output: Annotated[Path, Option(help="The result goes to OUTPUT/model.")] = Path("runs", stage.name),
        start: Annotated[str | None, Option(help="The checkpoint folder or Hub repo to start from.")] = None,
        held_out: Annotated[Path | None, Option(help="Songs to measure on.")] = None,
        resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint, if there is one.")] = False,
        offline: commands.Offline = False,
        device: commands.Device = "auto",
        quiet: commands.Quiet = False,
    ) -> None:
        if not data and "--print_config" not in context.args:
            raise InputError("name the songs to train on with --data")
        logging.getLogger("yue2_base").setLevel(logging.WARNING if quiet else logging.INFO)
        if offline:  # Before the Hub's client is imported. The other ranks inherit it.
            os.environ["HF_HUB_OFFLINE"] = "1"
        run = stage.build(recipe, data or [], output, start, held_out, resume, [*_placed(device), *context.args])
        result = run.fit(progress=not quiet)
        if run.trainer.is_global_zero:
            commands.print_result(result)
        run.leave()

    return train


def _placed(device: str) -> list[str]:
    """A kind of device means all of that kind."""
    if device == "auto":
        return []
    from yue2_base.devices import choose_device

    chosen = choose_device(device)
    card = {"trainer.devices": [chosen.index]} if chosen.type == "cuda" and chosen.index is not None else {}
    return flags({"trainer.accelerator": chosen.type} | card)


def flags(settings: Mapping[str, Any]) -> list[str]:
    """{"trainer.max_steps": 9} → ["--trainer.max_steps=9"]."""
    as_json = partial(json.dumps, default=str, ensure_ascii=False)
    return [f"--{key}={value if isinstance(value, str | Path) else as_json(value)}" for key, value in settings.items()]


def _laid_over(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _laid_over(below.get(key), value) for key, value in above.items()}


def _listed(given: str | Path | Sequence[str | Path]) -> list[str | Path]:
    return [given] if isinstance(given, str | Path) else list(given)
