"""Best-of-N selection (appendix A.3 of the paper) among candidates that differ only in their seeds."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from yue2.inference.job import GenerationJob
from yue2.inference.loader import ModelBundle
from yue2.inference.song_engine import SongEngine
from yue2.lyrics import has_words
from yue2.protocol import MAX_CANDIDATES, SEED_LIMIT, is_integer_in_range
from yue2.results import BatchError, SongResult
from yue2.storage import RESULT_FILE
from yue2.workflows.batch import REPORT_FILE, generate_batch, generate_batch_in_directory
from yue2.workflows.output_directory import is_unused_directory, iter_unused_directories
from yue2_base import InputError
from yue2_base.commands import describe
from yue2_base.files import write_json

if TYPE_CHECKING:
    from yue2_eval import Jury

SELECTION_FILE = "selection.json"
PAPER_JUDGES = {"songbench", "q3o", "lyrics"}

# Names of `yue2_eval` judges, a function that gives better songs higher scores, or None for the default judge.
type Judges = Sequence[str] | Callable[[SongResult], float] | None

logger = logging.getLogger(__name__)


@dataclass
class Selection:
    """The successful candidates, the judges' `scores` for each of them, and the `index` of the best."""

    songs: list[SongResult]
    scores: list[dict[str, Any]]
    index: int

    @property
    def best(self) -> SongResult:
        return self.songs[self.index]


class CandidateSelector:
    """Generates `count` candidates of `job` in one batch, and selects the best.

    The constructor validates `count` and `judges`, so that an invalid value is rejected before any generation.
    """

    def __init__(self, engine: SongEngine, job: GenerationJob, count: int, judges: Judges) -> None:
        self._engine = engine
        self._song_id = job.request.id
        self._candidates = _create_candidate_jobs(job, count)
        self._score_function = judges if callable(judges) else None
        self._reranker = None if callable(judges) else _create_reranker(engine.models, job, judges)

    def select_in_memory(self) -> Selection:
        """Return the candidates and the selection. Raise BatchError if every candidate fails."""
        outcomes = generate_batch(self._engine, self._candidates)
        songs = [outcome for outcome in outcomes if isinstance(outcome, SongResult)]
        if not songs:
            raise BatchError(outcomes)
        for number, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Exception):
                logger.warning(f"warning: candidate {number} failed: {describe(outcome)}")
        best_index, scores = self._rank_songs(songs)
        return Selection(songs, scores, best_index)

    def select_in_directory(self, output_directory: Path, *, has_explicit_id: bool, resume: bool) -> dict[str, Any]:
        """Save the candidates below `output_directory`/ID, and return the `selection.json` that is written there."""
        if has_explicit_id:
            directory = output_directory / self._song_id
        else:
            directory = next(iter_unused_directories(output_directory, self._song_id))
        if not is_unused_directory(directory) and not (directory / REPORT_FILE).exists():
            raise InputError(f"{directory} contains no candidates to resume; choose another id")

        generate_batch_in_directory(self._engine, self._candidates, directory, resume=resume)
        candidate_paths = [directory / candidate.request.id for candidate in self._candidates]
        finished_paths = [path for path in candidate_paths if (path / RESULT_FILE).exists()]
        if not finished_paths:
            raise InputError(f"every candidate failed; see {directory / REPORT_FILE} for the errors")

        best_index, scores = self._rank_songs(map(SongResult.load, finished_paths))
        rows = [{"output": str(path), **values} for path, values in zip(finished_paths, scores, strict=True)]
        selection = {"output": str(finished_paths[best_index]), "candidates": rows}
        write_json(directory / SELECTION_FILE, selection)
        return selection

    def _rank_songs(self, songs: Iterable[SongResult]) -> tuple[int, list[dict[str, Any]]]:
        """Return the index of the best song, and the scores of all."""
        if self._score_function:
            values = [float(self._score_function(song)) for song in songs]
            return values.index(max(values)), [{"judge": value} for value in values]
        assert self._reranker
        self._engine.models.offload_weights(None)
        with TemporaryDirectory() as directory:
            inputs = [_export_for_judges(song, Path(directory, f"{index}.wav")) for index, song in enumerate(songs)]
            scores = self._reranker.scores(inputs)
        return self._reranker.choose(scores), scores


def _create_candidate_jobs(job: GenerationJob, count: int) -> list[GenerationJob]:
    """Return `count` copies of `job` with consecutive seeds."""
    if not is_integer_in_range(count, 1, MAX_CANDIDATES):
        raise InputError(f"the number of candidates must be from 1 to {MAX_CANDIDATES}, not {count!r}")
    candidates = []
    for index in range(count):
        request = replace(job.request, seed=(job.request.seed + index) % SEED_LIMIT, id=f"candidate-{index + 1}")
        candidates.append(replace(job, request=request, suppress_warnings=index > 0))
    return candidates


def _create_reranker(models: ModelBundle, job: GenerationJob, judge_names: Sequence[str] | None) -> Jury:
    """Load the named judges. The default is `lyrics` if it is applicable and available, and otherwise `agreement`."""
    try:
        from yue2_eval import Jury
    except ModuleNotFoundError:
        raise InputError("selecting a candidate needs the evaluator: pip install packages/yue2_eval") from None

    load_judges = partial(
        Jury,
        transcriber=models.model_config.transcriber,
        device=str(models.device),
        local_files_only=models.hub_options["local_files_only"],
    )
    names = [judge_names] if isinstance(judge_names, str) else list(judge_names or ())
    has_sung_words = has_words(job.request.lyrics) and not (job.controls.instrumental or models.model_config.wordless)
    reranker = None
    if not names and has_sung_words:
        with suppress(InputError, OSError):  # The speech model is not installed, or cannot be downloaded.
            reranker = load_judges(["lyrics"])
    reranker = reranker or load_judges(names or ["agreement"])

    if "agreement" in reranker.models and job.request.cot == "off":
        raise InputError("the judge 'agreement' needs a score, but cot is off; name another judge")
    if "lyrics" in reranker.models and not has_sung_words:
        raise InputError("the judge 'lyrics' needs sung words, but this song has none; name another judge")
    if not PAPER_JUDGES.issubset(reranker.models):
        logger.warning(f"Choosing by {' and '.join(reranker.models)}. The paper uses songbench, q3o and lyrics.")
    return reranker


def _export_for_judges(song: SongResult, audio_path: Path) -> dict[str, Any]:
    song.save(audio_path)
    return {"audio": audio_path, "style": song.request.style, "lyrics": song.request.lyrics, "abc": song.abc}
