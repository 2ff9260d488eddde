from .chords import voicing as voicing
from .differences import diff as diff
from .errors import ScoreError as ScoreError
from .events import Chord as Chord, Key as Key, Meter as Meter, Note as Note, Section as Section
from .files import load as load, native_text as native_text
from .harte import ChordLabel as ChordLabel, key_name as key_name
from .normal_form import MAX_TEMPO as MAX_TEMPO
from .options import ScoreFile as ScoreFile
from .overview import Part as Part, outline as outline, summary as summary
from .pitch import key_on as key_on, parse_key as parse_key
from .score import Score as Score
from .tonality import estimate_key as estimate_key

__version__: str
