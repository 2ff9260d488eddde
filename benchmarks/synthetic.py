"""Full-size checkpoints in the released layout, filled with seeded noise: right for speed and memory, not for sound.

python benchmarks/synthetic.py FOLDER
"""

import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import torch

from oobleck_vae import OobleckConfig, OobleckVAE
from yue2 import YuE2Config, YuE2Model


def build(folder: Path, layers: int = YuE2Config.num_hidden_layers) -> None:
    """Write FOLDER/model and FOLDER/vae, unless they are there."""
    torch.manual_seed(0)
    if not (folder / "model/weights_manifest.json").exists():
        with torch.device("meta"):
            model = YuE2Model(YuE2Config(num_hidden_layers=layers)).bfloat16()
        for tensor in model.to_empty(device="cuda" if torch.cuda.is_available() else "cpu").state_dict().values():
            # Gains near one and matrices scaled by their fan-in keep the activations in their usual range.
            spread = (3 / tensor.shape[-1]) ** 0.5
            tensor.uniform_(-spread, spread).add_(int(tensor.ndim == 1))
        model.save_pretrained(folder / "model")
    if not (folder / "vae/weights_manifest.json").exists():
        OobleckVAE(OobleckConfig()).save_pretrained(folder / "vae")
    vocabulary = distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken")
    shutil.copyfile(str(vocabulary), folder / "model/qwen.tiktoken")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
