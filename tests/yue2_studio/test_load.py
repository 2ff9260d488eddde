import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest

from tests.yue2_studio.serving import running, tiny
from yue2 import GenerationConfig, SongResult, YuE2Pipeline

CLIENTS, SONGS = 16, 64


@pytest.mark.slow
def test_under_load_and_a_kill_no_song_is_lost_repeated_or_mixed_up(model_dir, vae_dir, tmp_path):
    library, flags, servers, cancelled = tmp_path / "songs", tiny(model_dir, vae_dir, tmp_path), [], set()

    def answered(method, path, **options):
        """A client that gets no answer asks again."""
        for _ in range(1000):
            with suppress(httpx2.TransportError):
                return servers[-1].request(method, f"/api/jobs{path}", **options).raise_for_status().json()
            time.sleep(0.2)
        raise TimeoutError

    def client(numbers):
        for n in numbers:
            answered("POST", "", json={"kind": "render", "id": f"s{n}", "style": f"style {n}", "seed": n})
        cancelled.update(n for n in numbers if n % 5 == 0 and answered("DELETE", f"/s{n}")["state"] == "cancelled")
        return {n: answered("GET", f"/s{n}", params={"wait": 100})["state"] for n in numbers}

    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        servers.append(stack.enter_context(running(library, *flags)))
        clients = [pool.submit(client, range(first, SONGS, CLIENTS)) for first in range(CLIENTS)]
        while len(list(library.glob("s*"))) < 12 and not all(each.done() for each in clients):
            time.sleep(0.01)
        servers[0].kill()
        assert len(list(library.glob("s*"))) < 40
        servers.append(stack.enter_context(running(library, *flags)))
        states = {n: state for each in clients for n, state in each.result().items()}

    assert cancelled
    assert states == {n: "cancelled" if n in cancelled else "done" for n in range(SONGS)}
    songs = {int(folder.name[1:]): SongResult.load(folder) for folder in library.glob("[!.]*")}
    assert songs.keys() == states.keys() - cancelled
    settings = GenerationConfig.from_dict(songs[1].config["generation"])
    pipe = YuE2Pipeline.from_pretrained(model_dir, vae=vae_dir, dtype="float32", generation_config=settings)
    for n, song in songs.items():
        assert song.semantic.tokens == pipe.generate_semantic(pipe.plan(f"style {n}", "", seed=n)).tokens
