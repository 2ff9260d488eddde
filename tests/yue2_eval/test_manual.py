import json

import numpy as np
import pytest

from sheetsage2 import Labels, SheetSage2
from tests.manual import command, follow
from tests.yue2_eval.music import TUNE, record
from tests.yue2_eval.speech_models import qwen_omni, wav2vec2
from yue2_base.files import write_text

pytestmark = pytest.mark.slow

SEEDS = {"candidate_ar_seeds": [1, 2], "candidate_nar_seeds": [1, 2]}
FILES = {
    "songs/one.lyrics.txt": "[Verse]\nCarry the morning",
    "songs/one.style.txt": "pop",
    "prompts.csv": "id,style\none,pop",
    "songeval.csv": "id,songeval_avg\none,4",
    "systems.csv": "system,pq\nother,8",
    "m-a-p/WildSongBench/benchmark/reproduction_manifest.jsonl": json.dumps(
        {"prompt_index": 7, "style": "pop", "lyrics": "[Verse]\nla", **SEEDS}
    ),
    "short.json": json.dumps({"semantic": {"min_tokens": 25, "max_tokens": 25}}),
    "gallery.csv": "embedding,work\n0.npy,a\n1.npy,a\n2.npy,b",
    "queries.csv": "embedding,work,source\n3.npy,a,0.npy",
    "a.csv": "1,220,0.5\n2,440,0.5",
    "b.csv": "1,220,0.5\n2,330,0.5",
    "ratings.csv": "listener,song,system_a,system_b,answer\n1,1,X,Y,A\n2,2,Y,X,tie",
}
CHANGES = {
    "--candidates 8": "--candidates 2",
    "yue2 batch --input wsb": "yue2 batch --preset draft --config short.json --input wsb",
    "yue2 batch --input edits": "yue2 batch --preset draft --input edits",
    r"--judge audiobox.*": "",  # Each needs its makers' package: see test_makers.py.
    "yue2-eval edits": "yue2-eval edits --kind tempo",
    "--performed edited": "--performed edited --transcriber nano",  # Another name than the one that `songs` had.
}


def test_the_readme_runs(tmp_path):
    record(tmp_path / "songs/one.flac")
    followed = follow("packages/yue2_eval/README.md", tmp_path)
    assert json.loads(followed.commands[0].stdout)["agreement"]["corresponding"]["melody"] == 1
    assert followed.printed == "0.75\n"


def test_evaluating(tmp_path):
    """Untrained networks stand in for the recogniser and for Qwen3-Omni."""
    for name, text in FILES.items():
        write_text(tmp_path / name, text)
    for name, make in {"Qwen3-ASR-1.7B-hf": wav2vec2, "Qwen3-Omni-30B-A3B-Instruct": qwen_omni}.items():
        (tmp_path / "Qwen" / name).mkdir(parents=True)
        make(tmp_path / "Qwen" / name)
    for number, vector in enumerate([(1, 0), (0, 1), (1, 1), (1, 0)]):
        np.save(tmp_path / f"{number}.npy", np.array(vector, float))
    record(tmp_path / "theirs/one.flac")
    SheetSage2.from_pretrained("nano").transcribe(record(tmp_path / "songs/one.flac"), tmp_path / "transcriptions/one")
    Labels.from_score(TUNE).save(tmp_path / "references/one")

    commands = follow("docs/evaluating.md", tmp_path, CHANGES).commands
    printed = [json.loads(each.stdout) for each in commands if each.args[0] == "yue2-eval"]
    ours, _, compared, _, benchmark, _, edits, covers, folders, files, listening = printed
    assert ours["agreement"]["corresponding"]["melody"] == 1
    assert ours["systems"]["songs"]["per"] >= 1
    assert list(compared["indices"]) == ["songs", "theirs", "other"]
    assert benchmark["systems"]["wsb (lower PER of 2)"].keys() >= {"per", "q3o"}
    assert (edits["tempo"]["recordings"], edits["tempo"]["of"]) == (4, 4)
    assert covers["systems"]["all"]["mrr"] == 0.5
    assert (folders["vocal_f1"], folders["beat_f1"], files["vocal_f1"]) == (1, 1, 0.5)
    assert listening["criteria"]["answer"]["X vs Y"]["preference"] == 0.75
    again = command("yue2-eval songs songs/", tmp_path)  # The other verbs have since written to its folder.
    assert json.loads(again.stdout) == ours
