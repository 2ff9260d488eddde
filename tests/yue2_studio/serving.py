"""The real command, on a port of its own."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from functools import partial

import httpx2

from tests.support import command_line

TUNE = """X:1
T:
M:4/4
L:1/16
Q:1/4=125
V: Vocal clef=treble name="Vocal Melody" snm="Vocal"
V: Ins clef=treble name="Ins Melody" snm="Inst."
K:C
% verse
V: Vocal
"C"E4G4c4G4|"F"A4c4A4F4|"G"G4B4d4B4|"C"c8z8|
V: Ins
Z4|
"""
BROKEN = TUNE.replace("A4F4|", "A4F2|")


class Server(httpx2.Client):
    def __init__(self, process, library):
        self.process, self.library = process, library
        self.address = process.stdout.readline().strip().partition("/?")[0]
        assert self.address.startswith("http://"), "the studio did not start"
        super().__init__(base_url=self.address, timeout=120, trust_env=False)

    def submit(self, wait=0, **order):
        return self.post("/api/jobs", params={"wait": wait}, json={"kind": "render"} | order)

    def result(self, **order):
        job = self.submit(wait=100, **order).json()
        assert job.get("state") == "done", job
        return job["result"]

    def job(self, name, wait=0):
        return self.get(f"/api/jobs/{name}", params={"wait": wait}).json()

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def running(library, *flags, env=None, command="yue2-studio"):
    line = command_line(command, "--library", library, "--port", 0, *flags)
    options = {"env": os.environ | (env or {}), "preexec_fn": partial(signal.signal, signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            with Server(process, library) as server:
                yield server
        finally:
            process.kill()


def tiny(model_dir, vae_dir, folder, frames=12):
    """The flags for the reference model, with songs of so many frames."""
    settings = {"abc": {"min_tokens": 4, "max_tokens": 6}, "semantic": {"min_tokens": frames, "max_tokens": frames}}
    (path := folder / f"{frames}.json").write_text(json.dumps(settings | {"ode_steps": 1}))
    return ["--model", model_dir, "--vae", vae_dir, "--dtype", "float32", "--config", path, "--quiet"]
