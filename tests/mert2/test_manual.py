import json
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mert2 import MERT2, CodeHead, MERT2Config
from mert2.code_head import CodeHeadConfig
from tests.manual import follow
from tests.mert2.test_head_training import SIZES, SMALL, generate
from tests.mert2.test_probes import tone, write
from tests.mert2.test_training import COMMON, TINY
from tests.support import assert_within
from yue2_base.tables import write_csv
from yue2_base.training.stages import flags

pytestmark = pytest.mark.slow

DEEP = MERT2Config(8, 8, 24, 2, subsampling_channels=(128, 8, 8), subsampling_depths=(1, 1, 1))
BRIEF = {"trainer.max_steps": 2, "trainer.strategy": "auto", "trainer.logger": False, "data.workers": 0}


@pytest.fixture
def folder(tmp_path):
    """With a few recordings, and narrow encoders of the released depth."""
    for name, variant in {"FullSong": "fs", "30s": "30s"}.items():
        MERT2(replace(DEEP, variant=variant)).save_pretrained(tmp_path / f"m-a-p/MERT-v2-{name}")
    for number, name in enumerate(["recordings/a.wav", "clips/b.wav", "more.flac", "song.mp3", "song.flac"]):
        write(tmp_path / name, tone(220 * (number + 1), 2) / 2)
    return tmp_path


def options(settings):
    return shlex.join(flags(settings))


def test_the_readme_runs(folder):
    names = follow("packages/mert2/README.md", folder).names
    assert len(load_file(folder / "features/a.safetensors")) == len(names["clip"]) == 24
    assert names["frames"].shape == (250, 8)


def test_the_command_python_and_the_official_call_give_the_same_features(folder):
    names = follow("docs/features.md", folder).names
    model, stored = names["model"], load_file(folder / "features/more.safetensors")
    assert_within(stored["layer_23"], model.embed(folder / "more.flac", layers=23)[23], 1e-4)
    assert load_file(folder / "features/b.safetensors")["layer_24"].shape == names["means"][1][24].shape == (8,)
    for clip, waveform in zip(names["clips"], names["waveforms"], strict=True):
        assert_within(clip, model.embed(waveform, 24_000, pool=True)[24], 1e-4)


def test_the_papers_recipes_lead_from_recordings_to_a_tokenizer(folder):
    for name in ("some-music", "all-music"):
        (folder / name).symlink_to("recordings")
    changes = {rf"train {stage} .*": rf"\g<0> {options(COMMON | TINY[stage] | BRIEF)}" for stage in TINY}
    names = follow("docs/training/mert2.md", folder, changes | {"some-music": "some-music --teacher mel"}).names
    codes = load_file(folder / "codes/a.safetensors")["codes"]
    assert codes.equal(names["tokenizer"].tokenize(folder / "recordings/a.wav"))
    assert codes.shape == names["codes"].shape == (50,)
    assert MERT2.from_pretrained(folder / "runs/full-song/model").config.variant == "fs"


def test_heads_are_trained_and_used(folder):
    generate(folder / "songs/one", 0)
    generate(folder / "other-songs/two", 1)
    community = folder / "Mothersuperior/yue2-mothersuperior-realaudio-tokenizer-v4"
    community.mkdir(parents=True)
    state = CodeHead(CodeHeadConfig(input_size=8, **SIZES)).state_dict()
    save_file(state, community / "tokenizer_head_joint_v9.safetensors")
    brief = options(BRIEF | {"data.batch_size": 2})
    changes = {"--recipe paper": f"--recipe paper {brief} {options(SMALL)}", "--recipe nano": f"--recipe nano {brief}"}
    followed = follow("docs/training/code-head.md", folder, changes)
    assert 0 <= json.loads(followed.commands[0].stdout)["held_out/accuracy"] <= 1
    assert (followed.names["head"].config.layer, followed.names["codes"].dtype) == (21, torch.int64)
    assert CodeHead.from_pretrained(folder / "runs/nano-head/model").config.layer == 2
    assert all(len(load_file(folder / name / "a.safetensors")["codes"]) == 50 for name in ("codes", "community-codes"))


def test_each_probe_reports_its_layer_and_scores(folder):
    rows = [{"audio": f"genres/{('blues', 'jazz')[n % 2]}/{n}.wav"} for n in range(10)]
    for number, row in enumerate(rows):
        write(folder / row["audio"], tone(200 + 50 * number) / 2)
    write_csv(folder / "emotion.csv", [row | {"valence": n, "arousal": n * n} for n, row in enumerate(rows)])
    for name in ("keys", "gtzan"):
        write_csv(folder / f"{name}.csv", [row | {"label": ("C", "F#m")[n % 2]} for n, row in enumerate(rows)])
    genres, emotion, keys, gtzan = (json.loads(x.stdout) for x in follow("docs/training/probes.md", folder).commands)
    assert (genres["layer"], emotion["layer"], gtzan["layer"], gtzan["learning_rate"]) == (24, "all", 23, 5e-3)
    assert (list(keys["validation"]), list(emotion["test"])) == (["4", "12", "23"], ["r2", "r2_valence", "r2_arousal"])
