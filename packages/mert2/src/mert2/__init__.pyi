from .code_head import CodeHead as CodeHead
from .config import RELEASED as RELEASED, MERT2Config as MERT2Config, TokenizerConfig as TokenizerConfig
from .folders import FolderRun as FolderRun, Item as Item
from .model import MERT2 as MERT2, Encoded as Encoded
from .recording import Recording as Recording, Source as Source
from .tokenizer import SemanticTokenizer as SemanticTokenizer, load_tokenizer as load_tokenizer

__version__: str
