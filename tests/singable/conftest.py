"""Tiny random models."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import save_file

from singable import Lyricist
from singable.adapter import Adapter
from singable.bart import Bart, BartConfig
from singable.network import Additions
from tests.singable.songs import WORDS, tiny_tokenizer

WIDTH = 16


@pytest.fixture(scope="session")
def bart_dir(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("bart"), tiny_tokenizer()
    config = BartConfig(tokenizer.get_vocab_size(), WIDTH, 1024, 1, 2, 32, 1, 2, 32)
    random = torch.Generator().manual_seed(0)
    state = {name: torch.randn(x.shape, generator=random) * 0.3 for name, x in Bart(config).state_dict().items()}
    state |= {name: x + 1 for name, x in state.items() if "norm" in name and name.endswith("weight")}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    settings = {"model_type": "bart", "activation_function": "gelu", **dataclasses.asdict(config)}
    (folder / "config.json").write_text(json.dumps(settings))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def lyricist_dir(bart_dir, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("lyricist"), torch.Generator().manual_seed(1)
    shapes = {
        f"added.{name}": x.shape for name, x in Additions(WIDTH, tiny_tokenizer().get_vocab_size()).state_dict().items()
    }
    shapes |= {"bart.decoder.layers.0.fc1.down": (2, WIDTH), "bart.decoder.layers.0.fc1.up": (32, 2)}
    Adapter(str(bart_dir), WORDS, {name: torch.randn(x, generator=random) * 0.3 for name, x in shapes.items()}).save(
        folder
    )
    return folder


@pytest.fixture(scope="session")
def lyricist(lyricist_dir):
    from singable.search import Taste

    return dataclasses.replace(Lyricist.from_pretrained(lyricist_dir), taste=Taste(beams=2, tries=3))


@pytest.fixture(scope="session")
def chat_dir(tmp_path_factory):
    """An instruction-tuned model in form. Only this one imports transformers, which is slow."""
    import transformers

    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("chat"), tiny_tokenizer()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=tokenizer.get_vocab_size(), initializer_range=1.0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    template = "{% for turn in messages %}<s>{{ turn.content }}</s>{% endfor %}\n"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    return folder
