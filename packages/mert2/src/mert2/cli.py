"""The `mert2` command."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from safetensors import SafetensorError, safe_open
from typer import Argument, Exit, Option

from mert2 import __version__
from mert2.folders import FolderRun, Item
from mert2.probes.presets import PRESETS, SEED
from mert2.training import STAGES, TEACHERS
from yue2_base import InputError, commands
from yue2_base.commands import Device, Dtype, Loading, Offline, Overwrite, Quiet
from yue2_base.extras import require_extra
from yue2_base.training.stages import add_train_command

app = commands.application("Turn recordings into MERT2's music features or semantic codes, and train it.")

Inputs = Annotated[list[Path], Argument(help="Audio or video files, or folders to search for them.")]
Encoder = Annotated[str, Option(help="full-song, 30s, nano, a checkpoint folder or a Hub repo.")]


@app.command()
@commands.spread
def embed(
    inputs: Inputs,
    *,
    output: Annotated[Path, Option(help="Each recording's features go to OUTPUT/NAME.safetensors.")] = Path("features"),
    layers: Annotated[str | None, Option(help="Such as 12,23 or all. 1 is the first block.  [default: last]")] = None,
    pool: Annotated[bool, Option("--pool", help="Keep each layer's mean over time, not its frames.")] = False,
    window: Annotated[float | None, Option(help="Longest piece, in seconds.  [default: the model's context]")] = None,
    model: Encoder = "full-song",
    dtype: Dtype = "float32",
    overwrite: Overwrite = False,
    loading: Loading,
) -> None:
    """Write the features of each recording, skipping those that are done. The exit status is 1 if any failed."""
    chosen, show = _layers(layers), not loading.quiet
    run = FolderRun(inputs, output, ".safetensors", loading)
    from mert2.features import Embedder
    from mert2.model import MERT2

    encoder = MERT2.from_pretrained(model, dtype=dtype, defer=["layers"], **run.options)
    embedder = Embedder(encoder, chosen, pool, window)
    assert encoder.checkpoint
    settings = {"layers": embedder.layers, "pool": pool, "window_seconds": embedder.window_seconds, "dtype": dtype}
    items = run.pending(settings | {"model": encoder.checkpoint.fingerprint(progress=show)}, _origin, overwrite)
    if items:
        del encoder.layers[embedder.layers[-1] :]  # The deeper ones need not even be read.
        encoder.load(show)
    with commands.progress("embed", None, "seconds", show) as advance:
        for item, features in zip(items, embedder.run([item.source for item in items], None, advance), strict=True):
            if isinstance(features, Exception):
                run.fail(item.source, features)
                continue
            _save(run, item, {f"layer_{n}": x for n, x in features.items()}, frame_rate=encoder.config.frame_rate)
            features.clear()  # Before the next recording fills its own.
    run.finish()


@app.command()
@commands.spread
def tokenize(
    inputs: Inputs,
    *,
    model: Annotated[str, Option(help="A semantic tokenizer or a code head: nano, a folder, a file or a Hub repo.")],
    output: Annotated[Path, Option(help="Each recording's codes go to OUTPUT/NAME.safetensors.")] = Path("codes"),
    base_model: Annotated[str | None, Option(help="The encoder below a code head.  [default: its own]")] = None,
    dtype: Dtype = "float32",
    overwrite: Overwrite = False,
    loading: Loading,
) -> None:
    """Write the semantic codes of each recording, skipping those that are done. The exit status is 1 if any failed."""
    run = FolderRun(inputs, output, ".safetensors", loading)
    from mert2.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(model, base_model, dtype=dtype, **run.options)
    items = run.pending({"model": tokenizer.fingerprint(), "dtype": dtype}, _origin, overwrite)
    with commands.progress("tokenize", len(items), "recordings", not loading.quiet) as advance:
        for item in items:
            try:
                codes = tokenizer.tokenize(item.source)
            except InputError as error:
                run.fail(item.source, error)
            else:
                _save(run, item, {"codes": codes}, codebook_size=tokenizer.config.codebook_size)
            advance(1)
    run.finish()


@app.command()
def prepare(
    recordings: Annotated[Path, Argument(help="A folder of recordings, each with any NAME.lyrics.txt, or a manifest.")],
    output: Annotated[Path, Option(help="The prepared songs go to shards in this folder.")],
    teacher: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL:LAYER", help="Or cqt, mel or none. Repeat it for each view.  [default: MuQ and Qwen2-Audio]"
        ),
    ] = None,
    targets: Annotated[str | None, Option(help="The model from `train targets`: store its codes instead.")] = None,
    offline: Offline = False,
    device: Device = "auto",
    quiet: Quiet = False,
) -> None:
    """Store what `train` reads: audio, lyrics, spectra, and the teachers' features or the target codes."""
    if teacher and targets:
        raise InputError("--targets brings its own teachers; leave out --teacher")
    require_extra("preparing", ["nnAudio"], "mert2", "train")
    from mert2.training.prepare import prepare

    teachers = [] if targets or teacher == ["none"] else teacher or TEACHERS
    commands.print_result(prepare(recordings, output, teachers, targets, device, not quiet, offline))


add_train_command(app, "Train one stage of MERT2.", list(STAGES.values()))


@app.command()
def prepare_head(
    songs: Annotated[Path, Argument(help="A folder that holds the results of yue2 generate or yue2 batch.")],
    output: Annotated[Path, Option(help="The features and codes go to shards in this folder.")],
    model: Encoder = "full-song",
    layer: Annotated[int | None, Option(min=1, help="The one that the head reads.  [default: 21 of 24]")] = None,
    offline: Offline = False,
    device: Device = "auto",
    dtype: Dtype = "float32",
    quiet: Quiet = False,
) -> None:
    """Store the features and codes of a generator's songs, for `train head`."""
    from mert2.training.head_songs import prepare

    options: dict[str, Any] = {"dtype": dtype, "local_files_only": offline, "progress": not quiet}
    commands.print_result(prepare(songs, output, model, layer, device, **options))


@app.command()
@commands.spread
def probe(
    data: Annotated[Path, Argument(help="A folder with a sub-folder for each label, or a table with a column audio.")],
    *,
    task: Annotated[str, Option(help=f"classes, tags, values, key, beats, or: {', '.join(PRESETS)}.")] = "classes",
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="Of labels. Repeat it for more.  [default: all]")
    ] = None,
    layers: Annotated[str | None, Option(help="23, the better of 12,23, or all at once.  [default: last]")] = None,
    learning_rate: Annotated[float | None, Option(help="Adam's.  [default: the preset's, or 0.001]")] = None,
    seed: Annotated[int, Option(min=0, max=2**63, help="Of the probe, and of a split that is not given.")] = SEED,
    cache: Annotated[Path, Option(help="The features wait here for the next probe.")] = Path("features", "probes"),
    model: Annotated[str, Option(help="full-song, 30s, or any MERT2 or tokenizer checkpoint.")] = "full-song",
    dtype: Dtype = "float32",
    loading: Loading,
) -> None:
    """Train a small network on frozen features, and print its scores. The exit status is 1 if a recording failed."""
    settings: dict[str, Any] = {"layers": _layers(layers), "learning_rate": learning_rate, "seed": seed}
    require_extra("probing", ["torchmetrics", "mir_eval"], "mert2", "probe")
    from mert2.probes import study

    result = study.probe(
        data, task.lower(), model, cache, columns=column or (), dtype=dtype, **settings | loading.options
    )
    commands.print_result(result)
    if result["failed"]:
        raise Exit(1)


def _layers(text: str | None) -> list[int] | str | None:
    if text is None or text.strip().lower() == "all":
        return text and "all"
    try:
        return [int(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--layers must be all, or numbers such as 12,23, not {text!r}") from None


def _save(run: FolderRun, item: Item, tensors: dict[str, Any], **facts: float) -> None:
    from yue2_base.checkpoints import write_tensors

    if run.is_due(item):
        write_tensors(item.target, tensors, {k: json.dumps(v) for k, v in (facts | {"origin": item.origin}).items()})
        run.done(item)


def _origin(path: Path) -> object:
    with suppress(KeyError, SafetensorError, TypeError, ValueError), safe_open(path, "np") as file:
        return json.loads(file.metadata()["origin"])
    return None


def main() -> None:
    commands.run(app, __version__)
