"""Loading us and DiffSynth, and timing each in a process of its own."""

import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib.util import find_spec
from multiprocessing import get_context
from time import perf_counter
from unittest.mock import MagicMock

import torch

STYLE = "English, folk, warm female voice, 92 BPM"
LYRICS = "[Verse]\n" + "We carry the morning down to the sea\n" * 24
# DiffSynth imports these for its other models.
PEER_UNUSED = "accelerate ftfy imageio imageio.v3 modelscope peft PIL PIL.Image torchvision torchvision.transforms"
PEER_UNUSED += " torchvision.transforms.functional"


def now(options):
    if options.device == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


def exactly(count):
    return {"min_tokens": count, "max_tokens": count}


def timed(function, seconds, options):
    """`function`, with the duration of each call appended to `seconds`."""

    def wrapper(*args, **kwargs):
        started = now(options)
        result = function(*args, **kwargs)
        seconds.append(now(options) - started)
        return result

    return wrapper


def load_ours(options, preset="exact"):
    from yue2 import GenerationConfig, YuE2Pipeline

    generation = GenerationConfig(exactly(options.score_tokens), exactly(options.codes), options.steps)
    folder = options.checkpoints
    pipe = YuE2Pipeline.from_pretrained(
        folder / "model",
        vae=folder / "vae",
        device=options.device,
        generation_config=generation,
        preset=preset,
        progress=options.device == "cpu",
    )
    _ = pipe.model  # Everything now, as the peer does. A song would load each module when it needs it.
    pipe._models.offloader.require_modules(["vae"])
    return pipe


def load_peer(options):
    import transformers.modeling_utils  # noqa: F401  It looks for optional packages, so it goes before the stand-ins.

    absent = [name for name in PEER_UNUSED.split() if not find_spec(name.partition(".")[0])]
    sys.modules.update({name: MagicMock() for name in absent})
    from diffsynth.pipelines.yue2 import ModelConfig, YuE2Pipeline

    model, vae = (str(options.checkpoints / name / "model.safetensors") for name in ("model", "vae"))
    pipe = YuE2Pipeline.from_pretrained(
        torch_dtype=torch.bfloat16,
        device=options.device,
        model_configs=[ModelConfig(path=model), ModelConfig(path=vae, computation_dtype=torch.float32)],
        tokenizer_config=ModelConfig(path=str(options.checkpoints / "model/qwen.tiktoken")),
        generation_config=None,
    )
    pipe.generation_config = {"abc": exactly(options.score_tokens), "semantic": exactly(options.codes)}
    return pipe


def quietly(function, *args):
    with redirect_stdout(sys.stderr):
        return function(*args)


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(quietly, function, *args).result()
