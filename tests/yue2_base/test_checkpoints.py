import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from oobleck_vae import OobleckVAE
from tests.support import read_json
from yue2_base import InputError, checkpoints
from yue2_base.checkpoints import Checkpoint

BIAS = "decoder.layers.0.bias"


@pytest.fixture
def folder(vae_dir, tmp_path):
    return shutil.copytree(vae_dir, tmp_path / "copy")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    del tensors
    (folder / "model.safetensors").unlink()


def test_shards_load_as_one_file_does(folder, vae_dir):
    shard(folder)
    sharded, whole = (OobleckVAE.from_pretrained(path).state_dict() for path in (folder, vae_dir))
    torch.testing.assert_close(sharded, whole, atol=0, rtol=0)


def test_a_missing_shard_is_named(folder):
    shard(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match="no model-00002-of-00002"):
        OobleckVAE.from_pretrained(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    shard(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {BIAS: "../other.safetensors"}}))
    with pytest.raises(InputError, match="same folder"):
        OobleckVAE.from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({BIAS: None}, f"1 missing, such as {BIAS}"),
        ({"extra": torch.ones(1)}, "1 unexpected, such as extra"),
        ({BIAS: torch.ones(3)}, f"1 of the wrong shape, such as {BIAS}"),
        ({BIAS: torch.ones(32, dtype=torch.int8)}, "quantized"),
    ],
)
def test_tensors_that_do_not_fit_are_named(folder, vae_dir, change, cause):
    tensors = load_file(vae_dir / "model.safetensors") | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(InputError, match=cause):
        OobleckVAE.from_pretrained(folder)


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_truncated_file_is_refused(folder, kept):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut short"):
        OobleckVAE.from_pretrained(folder)


def test_another_model_is_refused(model_dir):
    with pytest.raises(InputError, match="'yue2' model, not 'yue2_vae'"):
        OobleckVAE.from_pretrained(model_dir)


def test_a_variant_that_we_cannot_run_is_refused(folder):
    config = read_json(folder / "config.json")
    config["decoder_config"]["use_nearest_upsample"] = True
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="use_nearest_upsample"):
        OobleckVAE.from_pretrained(folder)


@pytest.mark.parametrize("name", ["./absent", "/absent/model", "absent", "some/deep/folder"])
def test_a_missing_folder_is_not_taken_for_a_repo(name):
    with pytest.raises(FileNotFoundError, match="no checkpoint folder"):
        Checkpoint.find(name)


def test_weights_are_hashed_once_but_damage_is_still_found(folder, monkeypatch):
    OobleckVAE.from_pretrained(folder).save_pretrained(folder)
    hashed, file_record = [], checkpoints.file_record
    monkeypatch.setattr(checkpoints, "REMEMBER_DIGESTS_FROM_BYTES", 10_000)
    monkeypatch.setattr(checkpoints, "file_record", lambda path, *rest: hashed.append(path.name) or file_record(path))
    assert Checkpoint(folder).fingerprint() == Checkpoint(folder).fingerprint()
    assert hashed.count("model.safetensors") == 1
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"rust")
    with pytest.raises(InputError, match=r"does not match weights_manifest\.json"):
        OobleckVAE.from_pretrained(folder)
