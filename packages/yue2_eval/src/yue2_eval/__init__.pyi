from . import (
    agreement as agreement,
    edits as edits,
    indices as indices,
    listening as listening,
    lyrics as lyrics,
    reconstruction as reconstruction,
    retrieval as retrieval,
    selection as selection,
    transcription as transcription,
)
from .heard import Heard as Heard
from .jury import Jury as Jury
from .lyrics_metric import LyricErrorRate as LyricErrorRate
from .recogniser import Recogniser as Recogniser
from .transcription.pooled import TranscriptionScores as TranscriptionScores

__version__: str
