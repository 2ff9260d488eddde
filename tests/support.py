"""Reference cases, commands and a stand-in Hub, for the tests of every package."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[1]
TOKENIZER = Path(distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


class Case:
    def __init__(self, name):
        self.folder = ROOT / "tests/reference" / name
        self.facts = read_json(self.folder / "expected.json")
        self.arrays = load_file(self.folder / "expected.safetensors")
        self.layout = read_json(self.folder / "layout.json")

    def build(self, folder):
        tensors = {}
        for name, entry in self.layout["tensors"].items():
            random = np.random.RandomState(zlib.crc32(f"{self.layout['seed']}:{name}".encode()))
            low, high = entry["mean"] - entry["spread"], entry["mean"] + entry["spread"]
            tensors[name] = torch.tensor(random.uniform(low, high, entry["shape"]), dtype=torch.float32)
        for fixed in self.folder.glob("fixed.safetensors"):
            tensors |= load_file(fixed)
        shutil.copytree(self.folder / "files", folder, dirs_exist_ok=True)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder


YUE2, VAE, MERT2, SHEETSAGE2 = (Case(f"{name}-tiny") for name in ("yue2", "vae", "mert2", "sheetsage2"))


def repeated(clip, samples):
    """The reference cases' long inputs: an int16 clip over and over, at five levels in turn."""
    index = torch.arange(samples)
    return clip[index % len(clip)] * (8 - index // len(clip) % 5) / 262144


def assert_within(actual, expected, tolerance):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


def command_line(name, *arguments):
    return [shutil.which(name, path=Path(sys.executable).parent), *map(str, arguments)]


def run(name, *arguments, env=None, **options):
    """Run an installed command as a user would."""
    environment = os.environ | {"PYTHONUTF8": "1"} | (env or {})
    line = command_line(name, *arguments)
    return subprocess.run(line, capture_output=True, encoding="utf-8", env=environment, timeout=200, **options)


def assert_refused(result, *causes):
    assert result.returncode == 2, result.stderr
    (line,) = result.stderr.splitlines()
    assert all(str(cause) in line for cause in causes), line
    assert not result.stdout


@contextmanager
def stand_in_hub(repos):
    """Serve {repo id: folder} on loopback as the Hub does. Yields its address and the names of the files fetched."""
    commit, fetched = "1" * 40, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            owner, name, action, *rest = urlparse(self.path).path.removeprefix("/api/models").split("/")[1:] + [""] * 2
            folder = repos.get(f"{owner}/{name}")
            if folder is None:
                self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
            elif action == "resolve":
                body = (folder / rest[1]).read_bytes()
                fetched.extend([rest[1]] if self.command == "GET" else [])
                self.reply(body, 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'})
            elif action == "tree":
                files = [
                    {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": digest(path)}
                    for path in folder.iterdir()
                ]
                self.reply(json.dumps(files).encode(), 200, {})
            else:
                self.reply(json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode(), 200, {})

        do_HEAD = do_GET

        def reply(self, body, status, headers):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()


def digest(path):
    """A file's id in git."""
    return hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest()
