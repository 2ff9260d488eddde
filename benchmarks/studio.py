"""The studio under 16 clients, beside `pipe.batch` on the same songs. The last line of the output is JSON.

    python benchmarks/studio.py [--songs 64] [--model nano] [--preset draft]

The studio also saves each song, which `pipe.batch` does not, and shares the machine with its clients. Each of those
submits its songs at once, and then asks for the status of its oldest one twice a second. Both sides are warm.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import chain
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from sides import in_fresh_process

CLIENTS, PAUSE_SECONDS = 16, 0.5
STYLES = "pop", "ballad", "dance", "folk"


def request(number):
    return {"style": STYLES[number % len(STYLES)], "lyrics": "[Verse] [Chorus]", "seed": number}


def time_batch(options):
    from yue2 import SongRequest, YuE2Pipeline

    pipe = YuE2Pipeline.from_pretrained(options.model, preset=options.preset, progress=False)
    pipe(**request(0))
    started = time.perf_counter()
    pipe.batch([SongRequest(**request(number)) for number in range(options.songs)])
    return time.perf_counter() - started


def run_client(address, requests):
    """The seconds of each status call."""
    connection, seconds = HTTPConnection(address), []

    def call(method, path, body=None):
        connection.request(method, f"/api/jobs{path}", body and json.dumps(body), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())

    for job in [call("POST", "", {"kind": "render"} | body) for body in requests]:
        while job["state"] in ("queued", "running"):
            started = time.perf_counter()
            job = call("GET", f"/{job['id']}")
            seconds.append(time.perf_counter() - started)
            time.sleep(PAUSE_SECONDS * (job["state"] != "done"))
        assert job["state"] == "done", job
    return seconds


@contextmanager
def serve_studio(library, arguments):
    """Yields the server's address."""
    command = [sys.executable, "-c", "from yue2_studio.cli import main; main()", "--library", library, "--port", "0"]
    with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (address := server.stdout.readline().strip()):
                raise RuntimeError("the studio did not start")
            yield address.removeprefix("http://")
        finally:
            server.kill()


def time_studio(options):
    arguments = ["--model", options.model, "--preset", options.preset, "--quiet"]
    with (
        TemporaryDirectory() as library,
        serve_studio(library, arguments) as address,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        run_client(address, [request(0)])
        requests, start_time = [request(index) for index in range(options.songs)], time.perf_counter()
        durations = pool.map(lambda first: run_client(address, requests[first::CLIENTS]), range(CLIENTS))
        durations = list(chain.from_iterable(durations))
        return time.perf_counter() - start_time, durations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--songs", type=int, default=64)
    parser.add_argument("--model", default="nano")
    parser.add_argument("--preset", default="draft")
    options = parser.parse_args()
    batch, (studio, calls) = in_fresh_process(time_batch, options), time_studio(options)
    status = {"median": median(calls), "p95": quantiles(calls, n=20)[-1], "most": max(calls)}
    print(f"pipe.batch {batch:.1f} s, the studio {studio:.1f} s: {batch / studio:.1%} of its throughput")
    print(f"{len(calls)} status calls:", ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in status.items()))
    print(json.dumps({"throughput": batch / studio, "batch": batch, "studio": studio, "status_seconds": status}))
