from .config import RELEASED as RELEASED, SheetSage2Config as SheetSage2Config
from .labels import Labels as Labels
from .model import SheetSage2 as SheetSage2
from .prober.model import Prober as Prober
from .transcription import Transcription as Transcription
from .vocabulary import DEFAULT_PROMPTS as DEFAULT_PROMPTS

__version__: str
