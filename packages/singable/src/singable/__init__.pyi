from .defaults import default_model as default_model
from .fit import Fit as Fit, LineFit as LineFit, check as check
from .lyricist import Lyricist as Lyricist
from .melody import Phrase as Phrase, phrases as phrases

__version__: str
