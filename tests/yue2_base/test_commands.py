import numpy as np
import pytest
import torch

from yue2_base import commands


def run(work, monkeypatch):
    app = commands.application(None)
    app.command()(lambda: work())
    monkeypatch.setattr("sys.argv", ["command"])
    monkeypatch.setattr("logging.root.handlers", [])
    commands.run(app, "0")


@pytest.mark.parametrize("library", [np, torch])
def test_running_out_of_memory_is_one_line(library, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(lambda: library.empty(2**58), monkeypatch)
    (line,) = capsys.readouterr().err.splitlines()
    assert "not enough memory" in line


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="size"):
        run(lambda: torch.ones(2) + torch.ones(3), monkeypatch)
