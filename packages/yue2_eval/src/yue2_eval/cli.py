"""The `yue2-eval` command."""

from yue2_base import commands
from yue2_eval import __version__
from yue2_eval.commands.compare import compare
from yue2_eval.commands.covers import covers
from yue2_eval.commands.edits import edits
from yue2_eval.commands.listening import listening
from yue2_eval.commands.prompts import prompts
from yue2_eval.commands.songs import songs
from yue2_eval.commands.transcription import transcription

app = commands.application("Measure songs and transcriptions as the YuE2 paper does.")
for verb in (songs, compare, prompts, transcription, edits, covers, listening):
    app.command()(commands.spread(verb))


def main() -> None:
    commands.run(app, __version__)
