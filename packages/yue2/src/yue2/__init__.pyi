from . import protocol as protocol, storage as storage
from .cli.options import ModelOptions as ModelOptions
from .config import RELEASED as RELEASED, YuE2Config as YuE2Config
from .controls.score_controls import ScoreControls as ScoreControls, find_request_conflicts as find_request_conflicts
from .inference.job import GenerationJob as GenerationJob
from .model import YuE2Model as YuE2Model
from .pipeline import YuE2Pipeline as YuE2Pipeline
from .protocol import (
    FRAME_RATE as FRAME_RATE,
    GenerationConfig as GenerationConfig,
    Sampling as Sampling,
    SongRequest as SongRequest,
)
from .results import (
    BatchError as BatchError,
    SemanticResult as SemanticResult,
    SongResult as SongResult,
    SymbolicPlan as SymbolicPlan,
)
from .worker import JobFuture as JobFuture, Worker as Worker
from .workflows.cover import CoverSource as CoverSource
from .workflows.job_factory import create_job as create_job, create_job_from_fields as create_job_from_fields
from .workflows.lyrics_transcription import DEFAULT_RECOGNISER as DEFAULT_RECOGNISER
from .workflows.revisions import (
    create_edit_job as create_edit_job,
    create_extension_job as create_extension_job,
    create_retake_job as create_retake_job,
)

__version__: str
