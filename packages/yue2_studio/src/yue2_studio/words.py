"""Lyrics that fit a score, if `singable` is installed."""

from importlib.util import find_spec
from typing import Any

from pydantic import BaseModel

from yue2_base import InputError
from yue2_base.extras import install_command
from yue2_studio import sheets
from yue2_studio.orders import WriteLyrics


class Fit(BaseModel):
    """Either why the lyrics cannot be compared with the melody, or how they fit, as `text` and as `facts`."""

    problem: str | None = None
    text: str | None = None
    facts: dict[str, Any] | None = None


def can_check() -> bool:
    return bool(find_spec("singable"))


def can_write() -> bool:
    return can_check() and bool(find_spec("transformers"))


def check(order: WriteLyrics) -> None:
    if not can_write():
        raise InputError(f"writing lyrics needs singable and its extra: {install_command('yue2_studio', 'write')}")
    import singable

    singable.phrases(sheets.read(order.abc))


def fit(abc: str, lyrics: str) -> Fit:
    if not can_check():
        return Fit(problem="checking lyrics needs singable: pip install packages/singable")
    import singable

    try:
        found = singable.check(sheets.read(abc), lyrics)
    except InputError as error:
        return Fit(problem=str(error))
    return Fit(text=str(found), facts=found.to_dict())


def write(order: WriteLyrics, seed: int, model: str | None, hub: dict[str, Any]) -> str:
    """On the CPU, since the device's memory is the generator's."""
    import singable

    name = model or singable.default_model(order.about)
    lyricist = singable.Lyricist.from_pretrained(name, device="cpu", progress=False, **hub)
    return lyricist.write(sheets.read(order.abc), about=order.about, keep=order.keep, seed=seed)
