"""The generator's Lightning modules: the phases of the paper's Table 15, and fine-tuning with adapters."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from yue2 import weights
from yue2.config import RELEASED, Vocabulary, YuE2Config
from yue2.model import YuE2Model
from yue2.pipeline import YuE2Pipeline
from yue2.protocol import INSTRUCTIONS, GenerationConfig, SongRequest
from yue2.tokenizer import FILE_NAME, Tokenizer
from yue2.training import guide, objective, text
from yue2.training.examples import Example, Mixture, SongExamples, text_of
from yue2.training.guide import Guide
from yue2_base import InputError
from yue2_base.checkpoints import WEIGHTS, write_tensors
from yue2_base.files import whole_file
from yue2_base.training.adapters import Adapters
from yue2_base.training.feed import Examples
from yue2_base.training.shards import Shards
from yue2_base.training.task import Optimisation, Sound, State, Task, part, rebuilt

ADAPTER = "adapter.safetensors"
TOKEN_LOSS_WEIGHT = 0.25  # Beside the flow's (equation 7).
SAMPLE_SCORE_TOKENS, SAMPLE_CODES = 1024, 500
SAMPLE_SOLVER = GenerationConfig(ode_method="ab2", ode_steps=8)  # The run waits for it.
VOCABULARY_STEP = 128  # The vocabulary is padded to a multiple of this.
TOKENIZER_SONGS = 2000  # Enough to learn a small text tokenizer from.
NEEDS_CODES = "run `yue2 prepare` with a --tokenizer"

logger = logging.getLogger(__name__)


class Phase(Task):
    """What the phases share. Each says which of the two losses it has."""

    learns_tokens = learns_flow = packs = True

    def __init__(
        self,
        model: YuE2Model,
        text_tokenizer: bytes,
        optimisation: Optimisation,
        mixture: Mixture,
        guide: Guide,
        context: int,
    ) -> None:
        super().__init__(optimisation)
        guide.check(model.config)
        self.model, self.text_tokenizer, self.mixture, self.guide = model, text_tokenizer, mixture, guide
        self.context = min(context, model.config.max_position_embeddings)

    def examples(self, songs: Shards) -> Examples:
        config, cued = self.model.config, self.guide.weight > 0
        tokenizer = Tokenizer(self.text_tokenizer, config.vocabulary, config.wordless)
        return SongExamples(songs, tokenizer, self.mixture, self.context, self.learns_flow, self.packs, cued)

    def forward(self, songs: list[Example]) -> dict[str, Tensor]:
        guided_layer = self.guide.layer if self.guide.weight else None
        hidden, token_context = objective.run_token_expert(self.model, songs, guided_layer, self.learns_flow)
        errors = objective.compute_token_losses(self.model, songs, hidden) if self.learns_tokens else {}
        loss, contexts = hidden.new_zeros(()), [token_context]
        if errors:
            (score, score_count), (codes, code_count) = errors.values()
            loss = self.mean(score + codes, score_count + code_count)
        measures = {name: self.mean(*error) for name, error in errors.items()}
        if self.learns_flow:
            velocities, acoustic_context = objective.run_acoustic_expert(self.model, songs, token_context)
            contexts.append(acoustic_context)
            measures["flow"] = self.mean(*objective.compute_flow_loss(songs, velocities))
            loss = TOKEN_LOSS_WEIGHT * loss + measures["flow"]
        for context in contexts:
            for name, error in guide.errors(songs, context).items() if context.recorded_inputs else ():
                measures[name] = self.mean(*error)
                loss = loss + self.guide.weight * measures[name]
        return {"loss": loss, **measures}

    def identity(self) -> dict[str, Any]:
        """One that is learned again from other songs has other ids."""
        return {"model.text_tokenizer": hashlib.sha256(self.text_tokenizer).hexdigest()}

    def blocks(self) -> Iterable[nn.Module]:
        return [*self.model.token_expert.layers, *self.model.acoustic_expert.layers]

    def export(self, state: State, folder: Path, final: bool) -> None:
        with whole_file(folder / FILE_NAME) as file:
            file.write(self.text_tokenizer)
        rebuilt(YuE2Model, self.model.config, part(state, "model")).save_pretrained(folder)

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        """The opening of a new song for the first one's style and lyrics."""
        song = songs[0]
        dtype = "bfloat16" if "bf16" in self.trainer.precision else "float32"
        options: dict[str, Any] = {"device": self.device, "dtype": dtype, "generation_config": SAMPLE_SOLVER}
        options |= {"local_files_only": True, "verify_hashes": False, "progress": False}
        with YuE2Pipeline.from_pretrained(folder, vae=song.facts["vae"], **options) as pipe:
            request = SongRequest(text_of(song, "style"), text_of(song, "lyrics"))
            plan = pipe.plan(request=request, abc_sampling={"max_tokens": SAMPLE_SCORE_TOKENS})
            if not self.learns_flow:
                return {"score": plan.abc or ""}
            codes = pipe.generate_semantic(plan, sampling={"max_tokens": SAMPLE_CODES})
            audio = torch.from_numpy(pipe.decode(pipe.synthesize(codes))).T
            return {"score": plan.abc or "", "song": Sound(audio, pipe._models.vae_config.sample_rate)}


class Pretraining(Phase):
    """Next-token prediction from random weights. The export's acoustic expert is a copy of its token expert.

    Args:
        sizes: Those fields of YuE2Config that differ from the released model's.
        text_tokenizer: A model whose text tokenizer is taken, or the size of one to learn from the songs.
        unit_scale: Begin with embeddings of unit scale. Narrow layers soon drown those of the released 0.01.
        context: The most positions in a row.
    """

    learns_flow = False

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        mixture: Mixture,
        guide: Guide,
        sizes: dict[str, bool | int | float | list[int]] | None = None,
        text_tokenizer: int | str = RELEASED,
        unit_scale: bool = False,
        context: int = 16_384,
    ) -> None:
        songs.require("codes", NEEDS_CODES)
        if isinstance(text_tokenizer, str):
            tokens = text.borrowed(text_tokenizer)
        else:
            some = songs[:: 1 + len(songs) // TOKENIZER_SONGS]
            texts = [text_of(song, field) for song in some for field in ("style", "lyrics", "score") if field in song]
            openings = [SongRequest("", "", cot).text() for cot in INSTRUCTIONS]
            tokens = text.learned(texts + openings * len(some), text_tokenizer)
        model = YuE2Model(_new_config(sizes or {}, tokens, songs))
        for layer in model.modules() if unit_scale else ():
            if isinstance(layer, nn.Embedding | nn.Linear):
                nn.init.normal_(layer.weight, std=0.5 / layer.in_features**0.5 if isinstance(layer, nn.Linear) else 1)
        super().__init__(model, tokens, optimisation, mixture, guide, context)
        for name in ("acoustic_expert", "latent_embedding", "time_embedding", "velocity_head"):
            self.model.get_submodule(name).requires_grad_(False)

    def export(self, state: State, folder: Path, final: bool) -> None:
        copied = {f"model.acoustic_expert.{k}": v.clone() for k, v in part(state, "model.token_expert").items()}
        super().export(state | copied, folder, final)


class JointTraining(Phase):
    """Both experts, by 0.25 · cross-entropy + flow matching.

    Args:
        start: The checkpoint of the phase before.
        context: The most positions in a row.
    """

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        mixture: Mixture,
        guide: Guide,
        start: str | None = None,
        context: int = 24_576,
    ) -> None:
        if start is None:
            raise InputError("name the model of the phase before with --start")
        songs.require("codes", NEEDS_CODES)
        super().__init__(*_loaded(start, songs, "float32"), optimisation, mixture, guide, context)


class FineTuning(Phase):
    """Low-rank adapters on the projections of one expert or both.

    Args:
        start: The model to adapt.
        experts: token learns scores and codes; acoustic learns the sound.
        dtype: Of the frozen weights.
        context: The most positions of one song.
    """

    packs = False

    def __init__(
        self,
        songs: Shards,
        optimisation: Optimisation,
        mixture: Mixture,
        adapters: Adapters,
        start: str = RELEASED,
        experts: Literal["both", "token", "acoustic"] = "both",
        dtype: Literal["bfloat16", "float32"] = "bfloat16",
        context: int = 24_576,
    ) -> None:
        if experts == "acoustic":
            songs.require("codes", NEEDS_CODES)
        elif not any("codes" in song for song in songs):
            logger.warning("warning: these songs have no codes, so only the writing of scores is trained")
            experts = "token"
        super().__init__(*_loaded(start, songs, dtype), optimisation, mixture, Guide(), context)
        self.adapters, self.learns_tokens, self.learns_flow = adapters, experts != "acoustic", experts != "token"
        adapters.add(self.model, rf"{'.*' if experts == 'both' else experts}_expert\..*_proj")

    def setup(self, stage: str) -> None:
        if self.model.dtype == torch.bfloat16 and self.trainer.precision != "bf16-mixed":
            raise InputError(
                "weights in bfloat16 need trainer.precision bf16-mixed; for another, set model.dtype float32"
            )

    def export(self, state: State, folder: Path, final: bool) -> None:
        """The adapters each time. The merged model is gigabytes, so it waits for the end."""
        tensors = {
            f"{weights.released_name(layer)}.lora_{name}.weight": factor
            for layer, factors in self.adapters.factors(part(state, "model")).items()
            for name, factor in zip("AB", factors, strict=True)
        }
        write_tensors(folder / ADAPTER, tensors, {"rank": str(self.adapters.rank), "alpha": str(self.adapters.alpha)})
        if not final:  # An earlier end's no longer matches.
            (folder / WEIGHTS).unlink(missing_ok=True)
        else:
            super().export(self.adapters.merged({name: x.cpu() for name, x in state.items()}), folder, final)

    def samples(self, folder: Path, songs: Shards) -> dict[str, Sound | str | Tensor]:
        return super().samples(folder, songs) if self.global_step >= self.trainer.max_steps else {}


def _new_config(sizes: dict[str, bool | int | float | list[int]], text_tokenizer: bytes, songs: Shards) -> YuE2Config:
    text_size, codebook_size = len(text_tokenizer.split()) // 2, songs.settings["codebook_size"]
    used = Vocabulary(text_size, codebook_size).codes.stop
    from_data = {
        "vae": songs[0].facts["vae"],
        "vae_sha256": _vae_digest(songs),
        "text_vocab_size": text_size,
        "codebook_size": codebook_size,
        "vocab_size": used + -used % VOCABULARY_STEP,
    }
    try:
        return replace(YuE2Config(), **sizes, **from_data, latent_dim=songs.settings["latent_dim"])  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise InputError(f"model.sizes is wrong: {error}") from None


def _vae_digest(songs: Shards) -> str:
    return "".join(file["sha256"] for file in songs.settings["vae"]["files"].values())


def _loaded(start: str, songs: Shards, dtype: str) -> tuple[YuE2Model, bytes]:
    """A model that fits the songs, and the file of its text tokenizer."""
    checkpoint = YuE2Model.find(start)
    config = YuE2Model.read_config(checkpoint)
    for name in ("codebook_size", "latent_dim"):
        if (found := songs.settings[name]) not in (None, getattr(config, name)):
            raise InputError(f"{start} has {name} {getattr(config, name)}, but {songs.place} was prepared with {found}")
    if config.vae_sha256 not in ("", _vae_digest(songs)):
        raise InputError(f"{songs.place} was prepared with another VAE than {start} learned; use --vae {config.vae}")
    return YuE2Model.from_pretrained(checkpoint, dtype=dtype), checkpoint.file(FILE_NAME).read_bytes()
