import pytest

from yue2 import GenerationConfig, YuE2Pipeline


@pytest.fixture(scope="session")
def make_pipe(model_dir, vae_dir):
    def make(model=model_dir, ode_steps=2, **options):
        short = GenerationConfig({"min_tokens": 8, "max_tokens": 14}, {"min_tokens": 10, "max_tokens": 19}, ode_steps)
        defaults = {"vae": vae_dir, "device": "cpu", "dtype": "float32", "progress": False, "generation_config": short}
        return YuE2Pipeline.from_pretrained(model, **defaults | options)

    return make


@pytest.fixture(scope="session")
def pipe(make_pipe):
    return make_pipe()
