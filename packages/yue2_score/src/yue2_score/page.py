"""One self-contained web page with a score's engraving and its preview."""

from base64 import b64encode
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

from yue2_score.overview import summary
from yue2_score.score import Score

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
  body {{ max-width: 56rem; margin: 0 auto; padding: 0 1rem; font: 1rem/1.5 system-ui, sans-serif; background: white }}
  audio {{ position: sticky; top: 0.5rem; width: 100% }}
  img {{ width: 100% }}
</style>
<h1>{title}</h1>
<p>{facts}</p>
<audio controls src="data:audio/mpeg;base64,{audio}"></audio>
<img alt="The engraved score" src="data:image/svg+xml;base64,{engraving}">
</html>
"""


def html(score: Score, title: str) -> str:
    with TemporaryDirectory() as folder:
        score.save(preview := Path(folder, "preview.mp3"))
        audio, engraving = (b64encode(data).decode() for data in (preview.read_bytes(), score.to_svg().encode()))
    facts = summary(score)
    line = " · ".join(facts[name] for name in ("key", "meter", "tempo", "length"))
    return PAGE.format(title=escape(title), facts=escape(line), audio=audio, engraving=engraving)
