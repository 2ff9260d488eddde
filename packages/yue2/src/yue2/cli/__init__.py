"""The `yue2` command. Modules that import torch are imported inside the subcommands, so that `--help` is fast."""

from collections.abc import Callable

from yue2 import __version__
from yue2.cli import data, doctor, generate, revise
from yue2.training import STAGES
from yue2_base import commands
from yue2_base.training.stages import add_train_command

app = commands.application("Generate songs with YuE2: style and lyrics in, a score and 48 kHz stereo audio out.")

SUBCOMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate.generate_song,
    "cover": generate.generate_cover,
    "edit": revise.edit_song,
    "extend": revise.extend_song,
    "retake": revise.retake_span,
    "batch": generate.generate_batch,
    "corpus": data.build_corpus,
    "prepare": data.prepare_dataset,
    "doctor": doctor.report_installation,
}
for name, subcommand in SUBCOMMANDS.items():
    app.command(name)(commands.spread(subcommand))
add_train_command(app, "Train the generator on prepared songs.", list(STAGES.values()))


def main() -> None:
    commands.run(app, __version__)
