"""Locating, validating and lazily loading the generator, its tokenizer and the VAE."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

import oobleck_vae
import yue2
import yue2_base
from oobleck_vae import OobleckVAE
from yue2 import lora, prompts, tokenizer
from yue2.inference import flow
from yue2.inference.job import GenerationJob
from yue2.inference.memory import GIB, INT8_MODULES, OFFLOADABLE_MODULES, MemoryPlanner
from yue2.inference.offloading import GENERATOR_MODULES, WeightOffloader
from yue2.model import YuE2Model
from yue2.protocol import GenerationConfig, Preset, SongRequest, is_number_in_range
from yue2.storage import FIXED_CONFIG_FIELDS, identity
from yue2_base import NANO, InputError
from yue2_base.checkpoints import Checkpoint
from yue2_base.devices import choose_device, choose_dtype, dtype_name, fast_dtype, release_memory
from yue2_base.files import file_record
from yue2_base.inference.model_runner import ModelRunner

MAX_LORA_STRENGTH = 4

# Identifies the code that generates a song.
RUNTIME_SHA256 = identity({package.__name__: package.__version__ for package in (yue2, oobleck_vae, yue2_base)})


class ModelBundle:
    """The models of one pipeline. Checkpoints are located and verified at once; weights are loaded on first use.

    The arguments are those of `YuE2Pipeline.from_pretrained`. `preset` includes any `int8` or `half_vae` override,
    and `hub_options` contains `local_files_only`, `token` and `cache_dir`.
    """

    def __init__(
        self,
        model: str | Path,
        vae: str | Path | None,
        *,
        revision: str | None,
        vae_revision: str | None,
        hub_options: dict[str, Any],
        device: str | torch.device,
        dtype: str | torch.dtype,
        preset: Preset,
        memory_budget_gib: float | None,
        verify_hashes: bool,
        progress: bool,
    ) -> None:
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.vae_dtype = fast_dtype(self.device) if preset.half_vae else torch.float32
        self.preset = preset
        self.hub_options = hub_options
        self.progress = progress

        self._model_checkpoint = YuE2Model.find(model, progress, revision=revision, **hub_options)
        meta_model = YuE2Model.outline(self._model_checkpoint)
        self.model_dir = self._model_checkpoint.folder
        self.model_config = meta_model.config

        vae = vae or self.model_config.vae
        self._vae_checkpoint = OobleckVAE.find(vae, progress, revision=vae_revision, **hub_options)
        meta_vae = OobleckVAE.outline(self._vae_checkpoint)
        self.vae_dir = self._vae_checkpoint.folder
        self.vae_config = meta_vae.config

        vae_bytes = sum(weight.numel() for weight in meta_vae.decoder.parameters()) * self.vae_dtype.itemsize
        self.memory = MemoryPlanner(meta_model, self.device, self.dtype, preset.int8, vae_bytes, memory_budget_gib)
        self.memory_budget_gib = self.memory.budget_bytes / GIB
        self.context_length = self.memory.context_length
        self.vae_core_frames = self.memory.select_vae_tile(OFFLOADABLE_MODULES)

        if self.model_config.latent_dim != self.vae_config.latent_dim:
            raise InputError(
                f"vae {vae} has latent_dim={self.vae_config.latent_dim}, "
                f"but model {model} has latent_dim={self.model_config.latent_dim}"
            )
        tokenizer_path = self._model_checkpoint.file(tokenizer.FILE_NAME)
        self.tokenizer = tokenizer.Tokenizer(tokenizer_path, self.model_config.vocabulary, self.model_config.wordless)
        self.weights: dict[str, Any] = {
            "mot": self._model_checkpoint.fingerprint(verify_hashes, progress),
            "vae": self._vae_checkpoint.fingerprint(verify_hashes, progress),
        }
        self.load_timing: dict[str, float] = {}

    @property
    def model(self) -> YuE2Model:
        """The fully loaded generator. It then stays on the device until `close`, regardless of the memory budget."""
        self.offloader.pin_generator()
        return self.offloader.model

    @property
    def offloader(self) -> WeightOffloader:
        return self._runtime[0]

    @property
    def runner(self) -> ModelRunner:
        """Runs the token expert, and owns the KV cache."""
        return self._runtime[1]

    @cached_property
    def _runtime(self) -> tuple[WeightOffloader, ModelRunner]:
        """Each large module is loaded on first use, so that planning starts sooner."""
        options: dict[str, Any] = {"device": self.device, "verify_hashes": False, "progress": False}
        with torch.inference_mode(False):
            model = YuE2Model.from_pretrained(
                self._model_checkpoint,
                dtype=self.dtype,
                frozen=True,
                int8=INT8_MODULES if self.preset.int8 else [],
                defer=sorted(GENERATOR_MODULES),
                **options,
            )
        load_vae = partial(
            OobleckVAE.from_pretrained, self._vae_checkpoint, dtype=self.vae_dtype, defer=["encoder"], **options
        )
        offloader = WeightOffloader(model, load_vae, self.memory, self.load_timing, self.progress)
        return offloader, offloader.create_runner()

    def load_alternative_vae(self, name: str | Path) -> OobleckVAE:
        """Load another VAE with this bundle's device, dtype and Hub options. The bundle does not retain it."""
        return OobleckVAE.from_pretrained(
            name, device=self.device, dtype=self.vae_dtype, progress=self.progress, **self.hub_options
        )

    def load_lora(self, path: Path, token_strength: float, acoustic_strength: float) -> None:
        """Add a LoRA adapter, which is merged when the weights are next loaded."""
        strengths = [token_strength, acoustic_strength]
        if not all(is_number_in_range(strength, -MAX_LORA_STRENGTH, MAX_LORA_STRENGTH) for strength in strengths):
            raise InputError(f"strength must be from -{MAX_LORA_STRENGTH} to {MAX_LORA_STRENGTH}, not {strengths}")
        self._model_checkpoint = lora.adapted(self._model_checkpoint, path, *strengths)
        fingerprint = {"sha256": file_record(path)["sha256"], "strengths": strengths}
        # A new dict, because earlier results refer to the previous one.
        self.weights = self.weights | {"lora": [*self.weights.get("lora", ()), fingerprint]}
        self.close()

    def unload_lora(self) -> None:
        """Remove all LoRA adapters. The weights are reloaded from the checkpoint, so they are restored exactly."""
        self._model_checkpoint = Checkpoint(self.model_dir)
        self.weights = {name: fingerprint for name, fingerprint in self.weights.items() if name != "lora"}
        self.close()

    def offload_weights(self, working_bytes: float | None) -> None:
        """Offload generator weights until `working_bytes` fit in the memory budget. None offloads all of them."""
        if "_runtime" not in vars(self):
            return
        if working_bytes is None:
            self.offloader.offload_all_modules()
        else:
            self.offloader.require_modules([], working_bytes)

    def get_remaining_tokens(self, request: SongRequest, abc_ids: list[int] | None = None) -> int:
        """Return how many more score tokens fit in the context after the prompt and `abc_ids`.

        `abc_ids` defaults to the tokens of `request.abc`.

        Raises:
            InputError: The context cannot fit even the shortest song.
        """
        if abc_ids is None:
            abc_ids = self.tokenizer.encode(request.abc or "")
        prefix_length = len(prompts.build_prefix(request, self.tokenizer, abc_ids))
        remaining_tokens = self.context_length - flow.SMALLEST_CHUNK - prefix_length
        required_tokens = 0 if abc_ids or request.cot == "off" else 1
        if remaining_tokens < required_tokens:
            raise InputError(
                f"style, lyrics and score take {prefix_length:,} tokens, so the song exceeds the context length of "
                f"{self.context_length:,}; shorten them"
            )
        return remaining_tokens

    def build_song_config(self, job: GenerationJob) -> dict[str, Any]:
        """Return the contents of `config.json` for `job`."""
        request = job.request
        semantic = job.generation.semantic.with_default_penalty(self.model_config.code_repetition_penalty)
        generation = replace(job.generation, semantic=semantic).to_dict()
        defaults = GenerationConfig().to_dict()
        overrides = {key: value for key, value in generation.items() if value != defaults[key]}
        if request.guidance != replace(request, cfg_scale=None).guidance:
            overrides["cfg_scale"] = request.guidance
        config = {
            "generation": generation,
            "overrides": overrides,
            "cot": request.cot,
            "cfg_scale": request.guidance,
            "cfg_negative": "instruction_only" if request.cot == "off" else "same_instruction_and_exact_abc",
            "preset": self.preset.name,
            "quantization": "int8" if self.preset.int8 else "none",
            "vae_dtype": dtype_name(self.vae_dtype),
            "model_dtype": dtype_name(self.dtype),
            "vae_core_frames": self.vae_core_frames,
            "device": str(self.device),
            "memory_budget_gib": self.memory_budget_gib if self.memory.has_explicit_budget else None,
            "runtime_sha256": RUNTIME_SHA256,
            "decoder_release": self.vae_config.release_variant,
            **FIXED_CONFIG_FIELDS,
        }
        if origin := job.build_origin():
            config["origin"] = origin
        return config

    def close(self) -> None:
        """Free the weights. They are loaded again on the next use."""
        vars(self).pop("_runtime", None)
        self.load_timing.clear()
        release_memory(self.device)


def is_nano_fingerprint(fingerprint: dict[str, Any]) -> bool:
    """Return whether a generator's `fingerprint` is that of the bundled nano checkpoint."""
    return fingerprint.get("files") == YuE2Model.find(NANO).fingerprint()["files"]
