"""WildSongBench's prompts and seeds, as input for `yue2 batch`. It has no licence, so none of its text is shipped."""

from pathlib import Path
from typing import Any

from yue2_base import InputError
from yue2_base.commands import describe
from yue2_base.tables import Row, read_table

REPO, MANIFEST = "m-a-p/WildSongBench", "benchmark/reproduction_manifest.jsonl"
FIELDS = ("prompt_index", "style", "lyrics", "candidate_ar_seeds")


def requests(source: str = REPO, candidates: int = 2, **hub: Any) -> list[dict[str, Any]]:
    """`source` is the data set's repo, a copy of it, or its manifest. `hub` goes to the download."""
    return [request for row in read_table(_manifest(source, hub), *FIELDS) for request in _requests(row, candidates)]


def _requests(row: Row, candidates: int) -> list[dict[str, Any]]:
    index, seeds = int(row.number("prompt_index")), row.cells.get("candidate_ar_seeds")
    if not isinstance(seeds, list) or len(seeds) < candidates:
        raise InputError(f"{row.place}: candidate_ar_seeds must list at least {candidates} seeds")
    if row.cells.get("candidate_nar_seeds", seeds) != seeds:
        raise InputError(f"{row.place}: the two stages have different seeds, and a song takes only one")
    prompt = {"style": row.text("style", ""), "lyrics": row.text("lyrics", ""), "eval_index": index}
    prompt |= {name: row.cells[name] for name in ("lang", "style_target") if name in row.cells}
    return [{"id": f"wsb-{index:03}-{number}", **prompt, "seed": seeds[number]} for number in range(candidates)]


def _manifest(source: str, hub: dict[str, Any]) -> Path:
    path = Path(source)
    if path.exists():
        return path / MANIFEST if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, MANIFEST, repo_type="dataset", **hub))
    except Exception as error:  # The Hub's client raises its own, httpx's and built-in errors.
        raise InputError(f"{source} is not a folder, and cannot be downloaded: {describe(error)[:200]}") from error
