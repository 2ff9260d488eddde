"""The semantic tokenizer (§3.3 of the paper): a causal MERT2 with one discrete bottleneck."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert2.config import TokenizerConfig
from mert2.head_file import names_a_file
from mert2.model import MERT2, download_options
from mert2.network import Lengths, Rotary
from mert2.recording import Recording, Source
from yue2_base import InputError
from yue2_base.checkpoints import CONFIG, Checkpoint
from yue2_base.devices import exact_inference
from yue2_base.files import read_json
from yue2_base.layers import Linear

if TYPE_CHECKING:
    from mert2.code_head import CodeHead

BLOCK_FRAMES = 512  # At a time: six minutes of similarities to 32,768 entries would take over a gigabyte.


class Quantized(NamedTuple):
    codes: Tensor  # (batch, frames)
    features: Tensor  # (batch, frames, codebook_dim), of unit length
    entries: Tensor  # The chosen ones, likewise.
    restored: Tensor  # (batch, frames, hidden): the entries at the model's width. Gradients pass on to the features.
    codebook: Tensor  # (codebook_size, codebook_dim), of unit length


class Quantizer(nn.Module):
    """Chooses for each frame the entry of the highest cosine similarity, always in float32."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.project = Linear(config.hidden_size, config.codebook_dim)
        self.codebook = nn.Parameter(torch.empty(config.codebook_size, config.codebook_dim))
        self.restore = Linear(config.codebook_dim, config.hidden_size)
        nn.init.normal_(self.codebook, std=config.codebook_dim**-0.5)

    def forward(self, x: Tensor) -> Quantized:
        with torch.autocast(x.device.type, enabled=False):
            features, codebook = F.normalize(self.project(x).float(), dim=-1), F.normalize(self.codebook.float())
            blocks = features.detach().flatten(0, 1).split(BLOCK_FRAMES)
            codes = torch.cat([(block @ codebook.detach().T).argmax(-1) for block in blocks]).view(x.shape[:2])
            entries = F.embedding(codes, codebook)
            restored = self.restore(entries.detach() + (features - features.detach())).float()
        return Quantized(codes, features, entries, restored, codebook)


class SemanticTokenizer(MERT2, library_name="mert2", pipeline_tag="feature-extraction"):
    """Audio → one code every 40 ms. Deployed, it ends with the quantizer. In training, more layers follow it."""

    model_type = "mert2_tokenizer"
    config_class = TokenizerConfig
    nano = Path(__file__).parent / "nano/tokenizer"
    short_names: ClassVar[dict[str, str]] = {}  # None was released.
    float32_parts = ("log_mel", "quantizer")  # type: ignore[assignment]
    config: TokenizerConfig

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        self.quantizer = Quantizer(config)

    def tokenize(self, audio: Source, sampling_rate: int | None = None) -> Tensor:
        """Int64 (frames,) codes on the CPU. Audio longer than the model's context is encoded in equal pieces."""
        codes = []
        with Recording(audio, self.config, sampling_rate) as recording, exact_inference(self.device):
            for _, waveform in recording.pieces(self.config.context_seconds):
                quantized = self.quantizer(self.below([waveform]))
                if not quantized.features.isfinite().all():
                    raise InputError(f"{recording.name} has no codes: it is far too loud, or overflows dtype")
                codes.append(quantized.codes[0].cpu())
        return torch.cat(codes)

    def states(self, waveforms: Sequence[Tensor]) -> Iterator[Tensor]:
        """As MERT2's. The layers above `quantizer_layer` see nothing but the codes."""
        for x in islice(super().states(waveforms), self.config.quantizer_layer + 1):
            yield x
        lengths = [len(waveform) // self.config.frame_samples for waveform in waveforms]
        yield from self.above(self.quantizer(x).restored, lengths)

    def below(self, waveforms: Sequence[Tensor]) -> Tensor:
        """The quantizer's (batch, frames, hidden) input."""
        return next(islice(self.states(waveforms), self.config.quantizer_layer, None))

    def above(self, x: Tensor, lengths: Lengths) -> Iterator[Tensor]:
        """The layers that follow the quantizer, given its output."""
        rotary = Rotary(x.shape[1], self.config, x.device)
        for block in islice(self.layers, self.config.quantizer_layer, None):
            x = block(x, rotary, lengths)
            yield x

    def deployed(self) -> Self:
        """The same weights, without the layers above the quantizer."""
        with torch.device("meta"):
            cut = type(self)(replace(self.config, num_hidden_layers=self.config.quantizer_layer))
        state = self.state_dict()
        cut.load_state_dict({name: state[name] for name in cut.state_dict()}, assign=True)
        return cut

    def fingerprint(self) -> dict[str, Any]:
        """Sizes and digests that identify the files that it was loaded from."""
        assert self.checkpoint
        return self.checkpoint.fingerprint()


def load_tokenizer(
    name: str | Path, base_model: str | Path | None = None, device: str | torch.device = "cpu", **options: Any
) -> SemanticTokenizer | CodeHead:
    """Whatever turns audio into codes: a semantic tokenizer, or an approximate code head on the encoder `base_model`.

    Both have `tokenize`, `fingerprint` and `config.codebook_size`. The options are those of `from_pretrained`.
    A semantic tokenizer has its own encoder, and ignores `base_model`.
    """
    found: str | Path | Checkpoint = name
    if not names_a_file(name):  # A head may be a lone file.
        found = SemanticTokenizer.find(name, **download_options(options))
        kind = read_json(found.file(CONFIG)).get("model_type")
        if kind == SemanticTokenizer.model_type:
            return SemanticTokenizer.from_pretrained(found, device=device, **options)
        if kind != "mert2_code_head":
            raise InputError(f"{name} is a {kind!r} model, which gives no codes; name a tokenizer or a code head")
    from mert2.code_head import CodeHead

    return CodeHead.from_pretrained(found, device=device, base_model_path=base_model, **options)
