import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sheetsage2 import SheetSage2, SheetSage2Config
from sheetsage2.network import mixture
from sheetsage2.transcriber import Job, Transcriber
from sheetsage2.window_decoder import WindowDecoder
from tests.engine.support import run_task
from tests.support import SHEETSAGE2, assert_within, read_json, repeated, stand_in_hub
from yue2_base import InputError
from yue2_base.inference.engine import create_model_runner

ARRAYS, FACTS = SHEETSAGE2.arrays, SHEETSAGE2.facts
AUDIO = {name: repeated(ARRAYS["clip"], samples) for name, samples in FACTS["audio"].items()}
SONG = FACTS["songs"]["song"]


@pytest.fixture(scope="module")
def model(adapter_dir, mert2_dir):
    return SheetSage2.from_pretrained(adapter_dir, base_model_path=mert2_dir, progress=False)


@pytest.fixture(scope="module")
def memories(model):
    with torch.inference_mode():
        return {name: model.encode(audio[None])[0] for name, audio in AUDIO.items()}


@pytest.fixture(scope="module")
def brief(model):
    """An untrained model with a window of six seconds, which writes nonsense quickly."""
    torch.manual_seed(0)
    return SheetSage2(replace(model.config, input_audio_length=6.0, max_output_seq_len=48)).eval()


def edited(folder, destination, **changes):
    shutil.copytree(folder, destination)
    (destination / "config.json").write_text(json.dumps(read_json(folder / "config.json") | changes))
    return destination


@torch.inference_mode()
def test_the_merged_encoder_and_the_memory_match_the_released_code(model, memories):
    assert_within(model.encoder.layers[1].attn.query_proj.weight, ARRAYS["merged_query_weight"], 1e-6)
    padded = torch.nn.functional.pad(AUDIO["song"], (0, 7_200_000 - len(AUDIO["song"])))
    frames = ARRAYS["frame_index"].long()
    assert_within(mixture(model.layer_weight, model.encoder.states([padded]))[0, frames], ARRAYS["mixed"], 1e-3)
    assert_within(memories["song"][frames], ARRAYS["memory"], 1e-3)
    assert_within(memories["song"].mean(0), ARRAYS["memory_mean"], 1e-3)
    assert_within(memories["full_window"][::100], ARRAYS["full_window_memory"], 2e-4)


def test_teacher_forced_logits_match_the_released_code(model, memories):
    tokens, columns = ARRAYS["decoder_input"].long()[None], ARRAYS["logit_index"].long()
    assert_within(model.logits(tokens, ARRAYS["memory"][None])[0, :, columns], ARRAYS["decoder_only_logits"], 2e-4)
    with torch.inference_mode():
        logits = model(AUDIO["song"][None], tokens)[0]
    assert_within(logits[:, columns], ARRAYS["logits"], 1e-2)
    assert_within(logits.logsumexp(-1), ARRAYS["logits_logsumexp"], 1e-2)


@pytest.mark.parametrize("name", FACTS["greedy"])
@torch.inference_mode()
def test_greedy_decoding_gives_the_released_tokens(model, memories, name):
    case = FACTS["greedy"][name]
    config = replace(model.config, max_output_seq_len=case["max_length"])
    decoder = WindowDecoder(config, model.decoder, model.token_embedding, torch.float32)
    runner = create_model_runner(decoder, decoder.cache_layout)
    task = decoder.decode_window(runner.cache, memories[case["audio"]], case["prefix"], case["stop_time"])
    assert run_task(runner, task) == case["tokens"]


def test_a_waveform_becomes_the_released_score_and_files(model, tmp_path):
    stages = []
    result = model.transcribe(AUDIO["song"], tmp_path, sampling_rate=24_000, dtype="fp32", progress=stages.append)
    assert result["tokens"] == [FACTS["greedy"]["song"]["tokens"]]
    assert result["abc"] == SONG["abc"].replace("[K:Eb]z|", "z|").replace("^F4zz|", "^F4z2|")  # No false key change.
    assert {name: (tmp_path / name).read_text() for name in SONG["files"]} == SONG["files"]
    assert (tmp_path / "transcription.mid").read_bytes() == result["midi"]
    order = ["audio", "encoding", "decoding", "window_complete", "notation", "complete"]
    assert list(dict.fromkeys(stage["stage"] for stage in stages)) == order


def test_half_precision_is_the_same_asked_of_a_call_or_at_loading(model, adapter_dir, mert2_dir, song_file):
    half = SheetSage2.from_pretrained(adapter_dir, mert2_dir, dtype="bfloat16")
    for result in (
        model.transcribe(song_file, dtype="bf16", melody_only=True),
        half.transcribe(song_file, melody_only=True),
    ):
        assert result["abc"] == SONG["abc_melody_only"].replace("z[K:Eb]z|", "z2|")
    with pytest.raises(InputError, match="load it in float32"):
        half.transcribe(song_file, dtype="fp32")


def test_silence_gives_a_message_and_no_score(model):
    result = model.transcribe(np.zeros(240_000), sampling_rate=24_000)
    assert (result["abc"], result["events"]) == (None, [])
    assert "silent" in result["abc_error"]
    with pytest.raises(InputError, match="silent"):
        model.transcribe(np.zeros(240_000), sampling_rate=24_000, melody_only=True)


def test_saving_again_loses_no_edited_file_and_takes_no_songs_folder(model, song_file, tmp_path):
    result = model.transcribe(song_file, tmp_path)
    result.save(tmp_path)
    (tmp_path / "score.abc").write_text("my corrections")
    with pytest.raises(InputError, match="silent"):
        model.transcribe(np.zeros(5000), tmp_path, sampling_rate=24_000, melody_only=True)
    assert (tmp_path / "score.abc").read_text() == "my corrections"
    (tmp_path / "chord.lab").write_text("my chords")
    model.transcribe(song_file, tmp_path, max_seconds=2)
    assert sorted(path.read_text() for path in tmp_path.glob("edited-*")) == ["my chords", "my corrections"]
    (tmp_path / "result.json").write_text('{"status": "complete"}')
    with pytest.raises(InputError, match="not a transcription"):
        model.transcribe(song_file, tmp_path)


def test_recordings_in_a_batch_give_their_own_tokens_and_a_bad_one_stops_none(brief):
    recordings = [
        AUDIO["full_window"][start : start + length]
        for start, length in ((0, 300_000), (9, 50), (77_777, 60_000), (5000, 200_000))
    ]
    results = dict(brief.transcribe_many(recordings, sampling_rate=24_000, batch_size=2))
    assert "too short" in str(results.pop(1))
    assert len(results[0]["tokens"]) > 2
    for index, result in results.items():
        assert result["tokens"] == brief.transcribe(recordings[index], sampling_rate=24_000)["tokens"]


def test_a_job_goes_on_from_its_finished_windows(brief):
    audio, encoded = AUDIO["full_window"][:300_000], []
    whole = brief.transcribe(audio, sampling_rate=24_000)
    with brief.encoder_projection.register_forward_hook(lambda *_: encoded.append(1)):
        ((_, resumed),) = Transcriber(brief).run([Job(audio, 24_000, whole["tokens"][:2])])
    assert (resumed["tokens"], resumed["events"]) == (whole["tokens"], whole["events"])
    assert len(encoded) == len(whole["tokens"]) - 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompts": ["key"]}, "timestamp"),
        ({"overlap_seconds": 300}, "overlap"),
        ({"max_seconds": 0}, "max_seconds"),
        ({"dtype": "int4"}, "dtype"),
    ],
)
def test_bad_options_are_refused_before_the_audio_is_read(model, options, cause):
    with pytest.raises(InputError, match=cause):
        model.transcribe("no such file.wav", **options)


def test_the_wrong_parent_a_damaged_adapter_and_another_vocabulary_are_refused(adapter_dir, mert2_dir, tmp_path):
    with pytest.raises(InputError, match=r"not the parent.*variant is '30s'"):
        SheetSage2.from_pretrained(adapter_dir, edited(mert2_dir, tmp_path / "short", variant="30s"))
    other = edited(adapter_dir, tmp_path / "other", base_model_sha256="0" * 64)
    with pytest.raises(InputError, match=r"not the parent.*SHA-256"):
        SheetSage2.from_pretrained(other, mert2_dir)
    assert SheetSage2.from_pretrained(other, mert2_dir, verify_hashes=False).config.decoder_layers == 2
    tensors = load_file(adapter_dir / "model.safetensors")
    del tensors["adapter.layers.2.attn.out_proj.lora_B.weight"]
    save_file(tensors, edited(adapter_dir, tmp_path / "damaged") / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks adapter\.layers\.2"):
        SheetSage2.from_pretrained(tmp_path / "damaged", mert2_dir)
    with pytest.raises(InputError, match="tokenizer_fingerprint"):
        SheetSage2.from_pretrained(edited(adapter_dir, tmp_path / "v2", tokenizer_fingerprint="0"), mert2_dir)


def test_a_save_is_merged_under_the_released_names_and_loads_without_the_parent(model, mert2_dir, tmp_path):
    model.save_pretrained(tmp_path)
    names = {name for name in SHEETSAGE2.layout["tensors"] if not name.startswith("adapter.")}
    names |= {f"encoder.{name}" for name in load_file(mert2_dir / "model.safetensors")}
    assert set(load_file(tmp_path / "model.safetensors")) == names
    again = SheetSage2.from_pretrained(tmp_path)
    assert again.config == model.config
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_both_forms_load_by_repo_id_and_an_adapter_fetches_its_own_parent(model, adapter_dir, mert2_dir, tmp_path):
    model.save_pretrained(tmp_path / "merged")
    named = {"base_model_name_or_path": "someone/parent", "base_model_revision": "1" * 40}
    repos = {"someone/merged": tmp_path / "merged", "someone/parent": mert2_dir}
    repos["someone/adapter"] = edited(adapter_dir, tmp_path / "adapter", **named)
    script = "import torch; from sheetsage2 import SheetSage2; "
    script += "models = map(SheetSage2.from_pretrained, ['someone/merged', 'someone/adapter']); "
    script += "torch.testing.assert_close(*(model.state_dict() for model in models))"
    with stand_in_hub(repos) as (address, fetched):
        hub = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
        subprocess.run([sys.executable, "-c", script], env=os.environ | hub, check=True)
    assert fetched.count("model.safetensors") == 3


def test_the_default_sizes_are_the_released_ones():
    with torch.device("meta"):
        model = SheetSage2(SheetSage2Config())
    assert (sum(weight.numel() for weight in model.parameters()), len(model.released_state())) == (676_887_449, 1039)
