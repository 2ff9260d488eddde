"""Follow a page of the manual as its reader would: each `sh` and `python` example, in order, in one folder."""

import contextlib
import io
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
NANO_FOR = {
    "YuE2-3B": "yue2/src/yue2/nano",
    "YuE2-Vae": "oobleck_vae/src/oobleck_vae/nano",
    "YuE2-Vae-legacy": "oobleck_vae/src/oobleck_vae/nano",
    "MERT-v2-FullSong": "mert2/src/mert2/nano/encoder",
    "MERT-v2-30s": "mert2/src/mert2/nano/encoder",
    "SheetSage2": "sheetsage2/src/sheetsage2/nano",
}
SECONDS_A_COMMAND = 300
UV_RUN = "python3 -m venv .uv && .uv/bin/pip install uv && .uv/bin/uv run "


@dataclass
class Followed:
    commands: list = field(default_factory=list)  # A CompletedProcess for each command.
    names: dict = field(default_factory=dict)  # What the Python examples defined.
    printed: str = ""  # What they printed.


def examples(page):
    """Each command, and each Python program, with its language."""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M):
        if language == "python":
            yield language, block
        else:
            # The tests already run in the environment that `uv run` creates.
            block = re.sub(re.escape(UV_RUN) + r"(--extra \w+ )*", "", block)
            lines = re.sub(r"\s+# .*", "", block).replace("\\\n", " ").replace(" && ", "\n").splitlines()
            yield from ((language, line) for line in lines if line.strip())


def follow(page, folder, changes=None, names=None, env=None):
    """Run the page's examples in `folder`, where nano stands in for each released model that is not there already.

    `changes` maps patterns to replacements, for what is too large to run as it is written; each must apply.
    `names` are given to the Python examples, and `env` to the commands. `pip install` is only checked for sense.
    """
    steps = list(examples(page))
    for pattern, replacement in (changes or {}).items():
        assert any(re.search(pattern, text) for _, text in steps), f"{page} no longer has {pattern}"
        steps = [(language, re.sub(pattern, replacement, text)) for language, text in steps]
    stand_in_for_released(folder)
    followed = Followed(names=dict(names or {}))
    for language, text in steps:
        if language == "python":
            with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(text, page, "exec"), followed.names)
            followed.printed += printed.getvalue()
        elif text.startswith("pip install"):
            for place, extras in re.findall(r"([\w./]+)\[([\w,]+)\]", text):
                project = tomllib.loads((ROOT / place / "pyproject.toml").read_text("utf-8"))["project"]
                assert set(extras.split(",")) <= set(project["optional-dependencies"]), text
        else:
            followed.commands.append(result := command(text, folder, env))
            assert result.returncode == 0, f"{text}\n{result.stderr}"
    return followed


def stand_in_for_released(folder):
    """A folder with a repo's name is read in the repo's place."""
    (folder / "m-a-p").mkdir(exist_ok=True)
    for name, nano in NANO_FOR.items():
        if not (folder / "m-a-p" / name).exists():
            (folder / "m-a-p" / name).symlink_to(ROOT / "packages" / nano, target_is_directory=True)


def command(line, folder, env=None):
    """Run one line. Ours fork from a process that has imported torch and Lightning, which saves seconds each."""
    words = shlex.split(line)
    if env or words[0] not in PROJECT["scripts"] or sys.platform != "linux":
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        options = {"cwd": folder, "env": os.environ | path | (env or {}), "timeout": SECONDS_A_COMMAND}
        return subprocess.run(line, shell=True, capture_output=True, encoding="utf-8", **options)
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch._dynamo", "lightning.pytorch.cli", "scipy.signal"])
    with tempfile.TemporaryDirectory() as scratch:
        streams = Path(scratch, "stdout"), Path(scratch, "stderr")
        process = forks.Process(target=_main, args=(words, folder, streams))
        process.start()
        process.join(SECONDS_A_COMMAND)
        process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, *(path.read_text("utf-8") for path in streams))


def _main(words, folder, streams):
    multiprocessing.set_start_method(None, force=True)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(folder)
    sys.argv = words
    module, function = PROJECT["scripts"][words[0]].split(":")
    getattr(import_module(module), function)()
