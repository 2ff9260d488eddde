import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from collections import defaultdict
from importlib.metadata import requires
from pathlib import Path
from random import Random

import pytest
import torch

from tests.manual import UV_RUN
from tests.support import ROOT, run
from tests.yue2_studio.serving import TUNE, running
from yue2.storage import verify_result
from yue2.training.synthetic import band, tunes
from yue2_base.audio import write_audio


def settings(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))


BUNDLE = settings(ROOT)
BORROWED = r"torch(gen)?$|torch-|functorch|nvidia|triton|cuda"
MEMBERS = {folder.name: settings(folder)["project"] for folder in sorted((ROOT / "packages").iterdir())}


def test_the_root_is_the_union_of_the_packages():
    def outside(requirements):
        siblings = {member["name"] for member in MEMBERS.values()}
        return {requirement for requirement in requirements if re.match(r"[\w-]+", requirement)[0] not in siblings}

    needed = [requirement for member in MEMBERS.values() for requirement in member["dependencies"]]
    extras = defaultdict(set)
    for member in MEMBERS.values():
        for extra, requirements in member.get("optional-dependencies", {}).items():
            extras[extra] |= outside(requirements)
    needed = outside(needed) | extras["audio"] | extras["torch"]  # The other packages ask the base for these.
    assert set(BUNDLE["project"]["dependencies"]) == needed
    for extra, requirements in extras.items():
        assert set(BUNDLE["project"]["optional-dependencies"].get(extra, [])) == requirements - needed
    scripts = {name: target for member in MEMBERS.values() for name, target in member.get("scripts", {}).items()}
    assert BUNDLE["project"]["scripts"] == scripts
    sources = BUNDLE["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert sources == [f"packages/{name}/src/{name}" for name in MEMBERS]


def test_every_package_requires_the_version_in_the_python_version_file():
    expected = ">=" + (ROOT / ".python-version").read_text("utf-8").strip()
    assert {project["requires-python"] for project in (BUNDLE["project"], *MEMBERS.values())} == {expected}


def test_ci_runs_the_readme_test_command():
    readme_lines = (ROOT / "README.md").read_text("utf-8").splitlines()
    (test_command,) = (line for line in readme_lines if line.startswith(UV_RUN) and line.endswith("pytest"))
    assert test_command in (ROOT / ".ci/run").read_text("utf-8").splitlines()


@pytest.mark.parametrize("command", BUNDLE["project"]["scripts"])
def test_help_does_not_import_torch(command):
    result = run(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage:" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr.split()


@pytest.mark.parametrize("package", [name for name, member in MEMBERS.items() if "scripts" in member])
def test_a_command_tells_its_packages_version(package):
    (command,) = MEMBERS[package]["scripts"]
    assert run(command, "--version").stdout == MEMBERS[package]["version"] + "\n"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree, somewhere else."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "packages", folder / "packages")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", ".python-version"):
        shutil.copy(ROOT / name, folder)
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        subprocess.run(["git", *arguments.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheels(clone):
    """Each package's wheel, built from its sdist."""
    for name in MEMBERS:
        line = ["-m", "build", "--no-isolation", "--outdir", clone / "dist" / name, clone / "packages" / name]
        subprocess.run([sys.executable, *line], check=True, capture_output=True)
    return {name: next(clone.glob(f"dist/{name}/*.whl")) for name in MEMBERS}


def with_siblings(name):
    """The package, after those of ours that it declares."""
    needed = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in MEMBERS[name]["dependencies"]}
    needed |= {"sheetsage2"} if any(each.startswith("yue2[cover]") for each in MEMBERS[name]["dependencies"]) else set()
    return {name}.union(*map(with_siblings, needed & MEMBERS.keys()))


class Environment:
    """A new virtual environment. It borrows torch and the NVIDIA libraries, which take gigabytes.

    They lie outside it, so that no installer can write to them.
    """

    def __init__(self, folder, has_torch=True):
        self.folder, self.has_torch = folder, has_torch
        venv.create(folder / "venv")
        places = {"base": str(folder / "venv"), "platbase": str(folder / "venv")}
        self.scripts, self.packages = (Path(sysconfig.get_path(key, "venv", places)) for key in ("scripts", "purelib"))
        (folder / "borrowed").mkdir()
        (self.packages / "borrowed.pth").write_text(str(folder / "borrowed"))
        for path in Path(torch.__file__).parents[1].iterdir():
            if has_torch and re.match(BORROWED, path.name):
                (folder / "borrowed" / path.name).symlink_to(path)

    def pip(self, *targets):
        python = self.scripts / "python"
        self._call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *targets)

    def uv(self, *targets):
        """Several times as fast. It does not see the borrowed torch, and so is told what that needs."""
        if self.has_torch:
            (self.folder / "excluded.txt").write_text("torch")
            needed = [each for each in requires("torch") if not re.match(BORROWED, each) and "extra" not in each]
            targets = (*targets, *needed, "--excludes", "excluded.txt")
        self._call(sys.executable, "-m", "uv", "pip", "install", "--python", self.scripts / "python", *targets)

    def run(self, line):
        command, *arguments = shlex.split(line)
        return self._call(self.scripts / command, *arguments)

    def _call(self, *line):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(line, cwd=self.folder, capture_output=True, encoding="utf-8", env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout


SONG = "yue2 generate --model nano --style pop --lyrics [Verse] --seconds 6 --preset draft"
# What each package must do alone, and a part of what that prints.
ALONE = {
    "yue2_base": ("python -c 'import yue2_base.commands, yue2_base.tables; print(yue2_base.NANO)'", "nano"),
    "yue2_score": ("yue2-score show tune.abc tune.html", "tune.html"),
    "singable": ("singable check tune.abc words.txt --json", '"ok": true'),
    "oobleck_vae": ("oobleck-vae encode song.wav song.npy --model nano", "song.npy"),
    "mert2": ("mert2 embed song.wav --model nano", '"complete": 1'),
    "sheetsage2": ("sheetsage2 transcribe song.wav --model nano --render-score", '"complete": 1'),
    "yue2_eval": ("yue2-eval compare", "Suno v5 [paper]"),
    "yue2": (SONG, "audio.flac"),
}
WITHOUT_TORCH = ("yue2_base", "yue2_score", "singable")


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONE)
def test_a_package_works_with_only_what_it_declares(wheels, tmp_path, name):
    environment = Environment(tmp_path, has_torch=name not in WITHOUT_TORCH)
    environment.uv(*(wheels[each] for each in with_siblings(name)))
    assert {each for each in MEMBERS if (environment.packages / each).exists()} == with_siblings(name)
    assert not (environment.packages / "torch").exists()
    (tmp_path / "tune.abc").write_text("X:1\nM:4/4\nL:1/4\nK:C\nCEG2|")
    (tmp_path / "words.txt").write_text("Morning light")
    write_audio(tmp_path / "song.wav", band.perform(tunes.compose(Random(0)), "pop")[:, : 8 * 48_000], 48_000)
    line, printed = ALONE[name]
    assert printed in environment.run(line)
    if name != "singable":  # Whose lyricist needs an extra.
        environment.run(f"python -c 'from {name} import *'")
    if name == "yue2":
        with pytest.raises(AssertionError, match=r'install packages/mert2 packages/sheetsage2 "packages/yue2\[train'):
            environment.run("yue2 train lora --recipe nano --data songs")


@pytest.mark.slow
def test_the_studio_works_without_its_extras_and_names_them_when_they_are_missed(wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.uv(*(wheels[each] for each in with_siblings("yue2_studio")))
    with running(tmp_path / "songs", "--model", "nano", command=environment.scripts / "yue2-studio") as server:
        assert server.get("/vendor/lit-html.js").is_success
        assert server.result(kind="plan", style="pop", lyrics="[Verse]")["abc"]
        assert "packages/yue2_eval" in server.submit(kind="measure", song="any").json()["detail"]
        assert "singable" in server.submit(kind="lyrics", abc=TUNE).json()["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("parts", [[""], with_siblings("yue2")], ids=["root", "packages"])
def test_pip_installs_from_git_and_a_song_is_made(clone, tmp_path, parts):
    environment = Environment(tmp_path)
    environment.pip(*(f"git+{clone.as_uri()}" + (part and f"#subdirectory=packages/{part}") for part in parts))
    assert verify_result(tmp_path / json.loads(environment.run(SONG))["output"])
    assert (environment.packages / "yue2/pipeline.py").is_file()


@pytest.mark.slow
def test_uv_resolves_all_extras_together(clone):
    """`uv run` resolves every extra of every package, whichever it installs."""
    command = [sys.executable, "-m", "uv", "lock", "--dry-run"]
    result = subprocess.run(command, cwd=clone, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
