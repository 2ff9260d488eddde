"""The `yue2-studio` command."""

import socket
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from yue2 import DEFAULT_RECOGNISER, RELEASED, ModelOptions
from yue2_base import InputError, commands
from yue2_base.files import locked, read_text, write_text
from yue2_studio import __version__
from yue2_studio.guard import check_access

PORT = 7820

app = commands.application(None)


@app.command()
@commands.spread
def studio(
    library: Annotated[Path, Option(help="The folder of songs.")] = Path("runs/default"),
    port: Annotated[int | None, Option(min=0, max=65535, help=f"0 takes a free one.  [default: {PORT}]")] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but localhost needs a token.")] = "127.0.0.1",
    token: Annotated[str | None, Option(envvar="YUE2_STUDIO_TOKEN", help="What clients must show.")] = None,
    allow_host: Annotated[list[str] | None, Option(metavar="NAME", help="Another name by which it is reached.")] = None,
    stdio: Annotated[bool, Option("--stdio", help="Also serve one agent on stdin and stdout.")] = False,
    batch_size: Annotated[int | None, Option(min=1, help="Songs at a time.  [default: what fits, up to 8]")] = None,
    transcriber: Annotated[str | None, Option(help="nano, a folder or a Hub repo.  [default: the model's]")] = None,
    base_model: Annotated[str | None, Option(help="The MERT2 beneath it.  [default: the one that it names]")] = None,
    recogniser: Annotated[str, Option(help="The speech model that hears a recording's lyrics.")] = DEFAULT_RECOGNISER,
    lyricist: Annotated[str | None, Option(help="The model that writes lyrics.  [default: singable's]")] = None,
    *,
    model_options: ModelOptions,
) -> None:
    """Serve YuE2 as a page for musicians, an HTTP API for programs, and tools for agents."""
    names = allow_host or []
    check_access(host, token, names)
    with _listening(host, port if port is not None else 0 if stdio else PORT) as listener:
        address, noted = _address(listener), library / ".studio/address"
        other = read_text(noted) if noted.exists() else "another address"
        taken = f"a studio already serves {library} at {other}; use it, or another --library"
        with locked(noted.with_name("lock"), taken):  # Two would both take up the library's jobs.
            write_text(noted, address)
            pipe = model_options.load_pipeline()
            from yue2_studio.server import serve
            from yue2_studio.studio import Studio

            hearing = {"transcriber": transcriber, "base_model": base_model, "recogniser": recogniser}
            with closing(
                Studio(pipe, library, model_options.model or RELEASED, batch_size, hearing, lyricist)
            ) as opened:
                print(address + ("/?token=YOUR_TOKEN" if token else ""), file=sys.stderr if stdio else None, flush=True)
                serve(opened, listener, token, names, stdio)


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}; try another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer waits 40 ms for an acknowledgement.
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}"


def main() -> None:
    commands.run(app, __version__)
