"""The CUDA path, with Triton's interpreter and imitated capture, against the eager runner."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from sheetsage2 import SheetSage2, transcriber as transcriber_module
from sheetsage2.transcriber import Job, Transcriber
from tests.engine.conftest import TINY_CONFIG
from tests.engine.imitated_capture import RecordedGraph, record_kernel_launches
from tests.engine.support import assert_same_song, get_execution_modes
from tests.yue2.runners import create_runner
from yue2 import SongRequest, YuE2Model
from yue2.inference.token_decoder import Phase
from yue2_base import layers
from yue2_base.inference import execution, paged_kv_cache
from yue2_base.inference.execution import ExecutionMode
from yue2_base.inference.graph_runner import GraphModelRunner
from yue2_base.inference.sequence import SamplingParams, SequenceGroup

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_interpreter")]


@pytest.fixture
def use_triton(use_execution_modes, monkeypatch):
    """Triton is the only mode, so a mismatch raises. The interpreter runs programs one by one, so tiles are large."""

    def use():
        use_execution_modes(ExecutionMode("triton-graph", uses_triton=True))
        monkeypatch.setattr(paged_kv_cache, "PAGE_SIZE", 16)
        monkeypatch.setattr(GraphModelRunner, "max_step_count", 3)
        monkeypatch.setattr("yue2_base.kernels.triton_linear.select_gemv_tile", lambda *_: (512, 4))
        monkeypatch.setattr("yue2_base.kernels.triton_attention.select_attention_tile", lambda *_: (2, 32, 0, 4, 1))

    return use


def test_whole_songs_with_guidance_a_late_song_and_one_that_ends_early(create_pipeline, use_triton):
    requests = [
        SongRequest("folk", "la", cfg_scale=1.5),
        SongRequest("", "", "off", cfg_scale=1),
        SongRequest("", "", "off"),
    ]
    expected_songs, token_indices = create_pipeline(8, 4).batch(requests, batch_size=1), []
    use_triton()
    songs = create_pipeline(8, 4).batch(requests, batch_size=2, on_token=lambda index, *_: token_indices.append(index))
    assert 1 not in token_indices[token_indices.index(2) :]
    for song, expected in zip(songs, expected_songs, strict=True):
        assert_same_song(song, expected)
        assert get_execution_modes(song) == {"triton-graph"}


def test_an_int8_song(create_pipeline, use_triton, use_execution_modes, monkeypatch):
    """The reference is plain torch on the same rounded weights, without the CPU's kernels, which round the input."""
    monkeypatch.setattr(layers, "supports_weight_only_int8", lambda: False)
    use_execution_modes()
    expected = create_pipeline(code_tokens=4, int8=True)("", "", cot="off")
    use_triton()
    assert_same_song(song := create_pipeline(code_tokens=4, int8=True)("", "", cot="off"), expected)
    assert get_execution_modes(song) == {"triton-graph"}


def test_transcriptions_with_a_late_recording(use_triton, monkeypatch):
    torch.manual_seed(0)
    config = SheetSage2.from_pretrained("nano", progress=False).config
    config = replace(config, hidden_size=32, num_attention_heads=2, decoder_layers=2, max_output_seq_len=16)
    model, runners, create_model_runner = SheetSage2(config).eval(), [], transcriber_module.create_model_runner
    for name, weight in model.decoder.state_dict().items():
        if "proj.weight" in name:
            weight.normal_(std=0.5)  # The tokens then depend on the audio.
    recordings = [torch.randn(48_000) * level for level in (0.3, 0.01, 0.1)]

    def record_runner(*args, **options):
        runners.append(create_model_runner(*args, **options))
        return runners[-1]

    def transcribe():
        jobs = [Job(recording, 24_000) for recording in recordings]
        list(Transcriber(model, progress=False).run(jobs, batch_size=2))
        return [job.windows for job in jobs]

    monkeypatch.setattr(transcriber_module, "create_model_runner", record_runner)
    expected = transcribe()
    assert all(expected)
    assert expected[0] != expected[1]
    use_triton()
    assert transcribe() == expected
    assert [runner.execution_mode for runner in runners] == ["eager", "triton-graph"]


class StepRecorded(BaseException):
    """Ends a decode call before its trial steps, which would have to run the kernels."""


def record_step(step):
    for _ in range(2):  # The first call also fills the rotary table.
        graph = RecordedGraph()
        with record_kernel_launches(graph), graph:
            step()
    raise StepRecorded([name for name, _ in graph.launches])


@pytest.mark.parametrize("int8_modules", [(), ("token_expert", "score_head", "code_head")], ids=["float", "int8"])
def test_the_launch_count_of_a_28_layer_step(use_triton, monkeypatch, tmp_path, int8_modules):
    """Recording raises on any host read."""
    use_triton()
    monkeypatch.setattr(execution, "capture_graph", record_step)
    YuE2Model(replace(TINY_CONFIG, num_hidden_layers=28)).save_pretrained(tmp_path)
    runner = create_runner(YuE2Model.from_pretrained(tmp_path, frozen=True, int8=int8_modules, progress=False))
    params = SamplingParams(end_id=0, max_tokens=1, temperature=1, top_k=100, top_p=0.95, repetition_penalty=1.2)

    def list_launches(sequence_count, phase):
        with ExitStack() as stack, torch.inference_mode():
            sequences = [stack.enter_context(runner.cache.open_sequence()) for _ in range(sequence_count)]
            for sequence in sequences:
                runner.cache.reserve(sequence, 1)
            with pytest.raises(StepRecorded) as recorded:
                runner.decode([SequenceGroup([sequence], [1], params, phase) for sequence in sequences], 1)
        return recorded.value.args[0]

    for phase in Phase:
        for sequence_count in (1, 2):
            launches = list_launches(sequence_count, phase)
            assert launches.count("paged_attention_kernel") == 28
            assert len(launches) <= 200
    assert len(list_launches(32, Phase.CODES)) == len(list_launches(8, Phase.CODES))
