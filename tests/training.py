"""What the tests of every trainer do: kill a run, give it two ranks, compare what it exports."""

import json
import os
import signal
import subprocess
import time
from random import Random

import torch
from safetensors.torch import load_file

TWO_RANKS = {"trainer.devices": 2, "trainer.strategy": "ddp", "trainer.accelerator": "cpu"}
SHARDED = TWO_RANKS | {"trainer.strategy": "fsdp"}


def short_recordings(folder):
    """Two songs of the corpus, cut to their first section, with their scores and texts."""
    from yue2.training.synthetic import builder, tunes

    for seed in (0, 3):
        builder.write_song(folder / f"{seed}.flac", tunes.compose(Random(seed)).reorder([1]), Random(seed))
    return folder


def finished(line):
    """The result that a command prints. `line` is as from `command_line`."""
    result = subprocess.run(list(map(str, line)), capture_output=True, encoding="utf-8", timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout[result.stdout.index("{") :])  # gloo greets on stdout.


def kill_after_a_checkpoint(line, output, how=signal.SIGKILL):
    """Returns the step of the checkpoint that is left, and the exit status."""

    def hear_ctrl_c():  # A background job inherits deafness to it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": hear_ctrl_c}
    with subprocess.Popen(list(map(str, line)), **options) as process:
        while not (found := [*output.glob("checkpoints/*.ckpt/meta.pt"), *filter(os.path.isfile, _saved(output))]):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        os.killpg(process.pid, how)
        process.communicate()
    assert found
    return int(_saved(output)[0].stem.removeprefix("step-")), process.returncode


def _saved(output):
    return sorted(output.glob("checkpoints/*.ckpt"))


def weights(run, name="model.safetensors"):
    return load_file(run / "model" / name)


def assert_same_weights(run, other, tolerance=0.0, name="model.safetensors"):
    torch.testing.assert_close(weights(run, name), weights(other, name), atol=tolerance, rtol=0)
