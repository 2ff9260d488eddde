"""Naming the command that installs what is missing."""

import re
from importlib.metadata import distributions, requires
from importlib.util import find_spec

from yue2_base import InputError

BUNDLE = "open-yue2"
SIBLING = r"mert2|oobleck-vae|sheetsage2|singable|yue2(?:-\w+)?"


def install_command(package: str, extra: str) -> str:
    """It goes on as the user began, with the bundle or with single packages: the two own the same files.

    Our packages are named by their paths, since pip would look for a bare name on PyPI.
    """
    if any(distributions(name=BUNDLE)):
        return f'pip install ".[{extra}]"'
    wanted = [line for line in requires(package) or () if re.search(rf"extra == .{extra}.", line)]
    siblings = {match[0].replace("-", "_") for line in wanted if (match := re.match(SIBLING, line))}
    paths = [f"packages/{name}" for name in sorted(siblings) if not find_spec(name)]
    return " ".join(["pip install", *paths, f'"packages/{package}[{extra}]"'])


def require_extra(job: str, modules: list[str], package: str, extra: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(f"{job} needs {missing[0]}: {install_command(package, extra)}")
