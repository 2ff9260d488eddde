import inspect
import subprocess
import sys
from dataclasses import replace

import pytest

from yue2 import GenerationConfig, Sampling, SongRequest, YuE2Pipeline
from yue2.protocol import get_preset

METHODS = {
    *("from_pretrained", "stream", "batch", "best_of", "cover", "edit", "extend", "retake"),
    *("plan", "generate_semantic", "synthesize", "decode", "effective_config", "load_lora", "unload_lora", "close"),
}
ATTRIBUTES = {
    *("model", "tokenizer", "device", "model_dir", "vae_dir", "weights", "load_timing"),
    *("generation_config", "memory_budget_gib", "vae_core_frames", "runtime_sha256"),
}


def test_pipeline_exposes_only_documented_members(pipe):
    assert {name for name in dir(pipe) if not name.startswith("_")} == METHODS | ATTRIBUTES


@pytest.mark.parametrize("name", ["__init__", "__call__", *sorted(METHODS)])
def test_pipeline_method_has_no_variadic_parameters(name):
    parameters = inspect.getargs(getattr(YuE2Pipeline, name).__code__)
    assert (parameters.varargs, parameters.varkw) == (None, None)


def test_stream_takes_the_parameters_of_call():
    assert inspect.signature(YuE2Pipeline.stream).parameters == inspect.signature(YuE2Pipeline.__call__).parameters


def test_request_from_dict_suggests_the_closest_key():
    with pytest.raises(TypeError, match="did you mean 'lyrics'"):
        SongRequest.from_dict({"style": "", "lyric": ""})


def test_replace_distinguishes_explicit_values_from_defaults():
    assert replace(Sampling(), top_k=5).with_default_penalty(1).repetition_penalty == 1
    assert replace(Sampling(), repetition_penalty=1.2).with_default_penalty(1).repetition_penalty == 1.2
    generation = get_preset("draft").apply_solver_defaults(replace(GenerationConfig(), ode_steps=32))
    assert (generation.ode_method, generation.ode_steps) == ("ab2", 32)


def test_importing_the_command_does_not_import_torch():
    program = "import sys, yue2.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
