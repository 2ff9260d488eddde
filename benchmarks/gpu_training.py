"""Training on one GPU: the full-size joint recipe, LoRA on a three-minute song, and two steps of every stage.

    python benchmarks/gpu_training.py [--only stages lora joint] [--checkpoints DIR] [--profile]

Each part prints one line of JSON when it ends, and a failure does not stop the others. All parts start together,
each in its own process, so that loading and compilation overlap. A timed part then waits for exclusive use of the GPU.

`stages` reads the archive --stage-data. Creating it needs av, but reading it does not: `--only prepare` creates it.
"""

import argparse
import dataclasses
import json
import os
import resource
import sys
import tarfile
import traceback
from contextlib import contextmanager
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from types import SimpleNamespace

PARTS = ("stages", "lora", "joint")
BAR = '"Am"A2c2e4d2c2B4|'  # At two seconds per bar, the token density of a real score.
FRAME_RATE = 25
LYRIC_LINES = "Sing the river to the sea,\nBring the morning back to me.\n"
SUNG_TUNE = """X:1
M:4/4
L:1/4
K:C
CCGG|AAG2|FFEE|DDC2|
w: Sing the riv- er to the sea, Bring the morn- ing back to me.
"""
# One process per chain. Each entry is (package, stage, dataset, start); start is a model or an earlier stage.
STAGE_CHAINS = [
    [("oobleck_vae", "vae", "audio", None)],
    [("mert2", "targets", "views", None), ("mert2", "head", "head", None)],
    [
        ("mert2", "pretrain", "mert2", None),
        ("mert2", "causal", "mert2", "pretrain"),
        ("mert2", "finetune", "mert2", "causal"),
        ("mert2", "quantizer", "mert2", "finetune"),
    ],
    [
        ("mert2", "pretrain", "mert2", None),
        ("mert2", "full-song", "mert2", "pretrain"),
        ("sheetsage2", "prober", "annotated", "full-song"),
        ("sheetsage2", "transcriber", "annotated", "full-song"),
    ],
    [("yue2", "pretrain", "songs", None), ("yue2", "lora", "songs", "nano")],
    [("yue2", "joint", "songs", "nano"), ("yue2", "anneal", "songs", "joint")],
    [("singable", "lengths", "verse/train", None), ("singable", "melodies", "verse/train", "lengths")],
]
STAGE_SETTINGS = {"trainer.max_steps": 2, "trainer.logger": False, "data.batch_size": 2, "data.workers": 0}


def print_result(name, result):
    os.write(1, (json.dumps({name: result}) + "\n").encode())  # One write, so that processes do not interleave.


@contextmanager
def report_result(name):
    """Yields a dictionary, and prints it on exit, with the error if there was one."""
    result, start_time = {}, perf_counter()
    try:
        yield result
    except Exception as error:
        traceback.print_exc(limit=-6)
        result["error"] = f"{type(error).__name__}: {error}"[:500]
    print_result(name, result | {"wall_seconds": round(perf_counter() - start_time, 1)})


def exit_process(failed):
    """Skips Lightning's teardown, which would copy the weights and the optimizer state to the host."""
    sys.stderr.flush()
    os._exit(int(failed))


def prepare_stage_data(archive_path):
    from mert2.training import STAGES, head_songs
    from mert2.training.prepare import prepare as prepare_mert2
    from oobleck_vae.training.prepare import prepare as prepare_audio
    from sheetsage2.training.prepare import prepare as prepare_annotated
    from yue2 import YuE2Pipeline
    from yue2.training.preparation import prepare as prepare_songs
    from yue2.training.synthetic.builder import build

    with TemporaryDirectory() as name:
        build(scratch := Path(name), 3, 0, None, False, progress=False)
        music, data = scratch / "train", scratch / "data"
        prepare_audio(music, data / "audio")
        prepare_mert2(music, data / "views", ["cqt", "mel"])
        STAGES["targets"].train("nano", data / "views", scratch / "targets", settings=STAGE_SETTINGS)
        prepare_mert2(music, data / "mert2", targets=scratch / "targets/model")
        prepare_annotated(music, data / "annotated")
        pipeline = YuE2Pipeline.from_pretrained("nano", preset="draft")
        for seed in range(2):
            pipeline("pop", "[Verse] [Chorus]", seed=seed).save_artifacts(scratch / f"generated/{seed}")
        head_songs.prepare(scratch / "generated", data / "head", "nano")
        prepare_songs(music, data / "songs", tokenizer="nano", vae="nano", transcriber="nano")
        prepare_lyricist_data(scratch / "verse", data)
        write_archive(data, archive_path)


def prepare_lyricist_data(source_directory, output_directory):
    """One tune, one poem and a tiny random BART."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import ByteLevelBPETokenizer

    from singable.bart import Bart, BartConfig
    from singable.training.prepare import prepare

    (author_directory := source_directory / "me").mkdir(parents=True)
    (author_directory / "song.abc").write_text(SUNG_TUNE)
    (author_directory / "poem.txt").write_text(LYRIC_LINES.lower())
    prepare([source_directory], output_directory / "verse", progress=False)
    (bart_directory := output_directory / "bart").mkdir()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([LYRIC_LINES], 300, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    tokenizer.save(str(bart_directory / "tokenizer.json"))
    config = BartConfig(tokenizer.get_vocab_size(), 16, 1024, 1, 2, 32, 1, 2, 32)
    state = {name: 0.3 * torch.randn(tensor.shape) for name, tensor in Bart(config).state_dict().items()}
    save_file(state, bart_directory / "model.safetensors", {"format": "pt"})
    settings = {"model_type": "bart", "activation_function": "gelu", **dataclasses.asdict(config)}
    (bart_directory / "config.json").write_text(json.dumps(settings))


def write_archive(data_directory, archive_path):
    """Replaces each large tensor with repetitions of an excerpt, which compress well and keep its shape and range."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    for path in data_directory.rglob("shard-*.safetensors"):
        with safe_open(path, "pt") as shard:
            metadata, tensors = shard.metadata(), {name: shard.get_tensor(name).clone() for name in shard.keys()}  # noqa: SIM118
        for name, tensor in tensors.items():
            if tensor.nbytes > 2**16:
                tensors[name] = tensor[len(tensor) // 2 + torch.arange(len(tensor)) % max(1, len(tensor) // 32)]
        save_file(tensors, path, metadata)
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(data_directory, ".")


def run_stage_chain(options, chain, scratch):
    sys.modules["av"] = None  # Training on prepared data must not need it.
    data, models, failed = scratch / "data", {}, False
    with tarfile.open(options.stage_data) as archive:
        archive.extractall(data, filter="data")
    for package, stage, dataset, start in chain:
        with report_result(f"{package} {stage}") as result:
            recipe, settings = "nano", STAGE_SETTINGS | {"trainer.accelerator": options.device, "trainer.devices": 1}
            if package == "singable":
                recipe, settings = "cpu", settings | {"model.base_model": data / "bart", "model.min_count": 1}
                settings["data.batch_size"] = 1
            stages, output = import_module(f"{package}.training").STAGES, scratch / package / stage
            run = stages[stage].build(recipe, data / dataset, output, models.get(start, start), settings=settings)
            models[stage] = output / "model"
            result |= {"loss": run.fit(progress=False)["loss"], "device": str(run.trainer.strategy.root_device)}
        failed |= "error" in result
    exit_process(failed)


def write_songs(directory, frame_counts, config):
    """A prepared dataset with random codes and latents, and texts of realistic length."""
    import torch

    from yue2_base.training.shards import prepare

    def make_song(item):
        seconds = item.frame_count // FRAME_RATE
        texts = {"style": "English, folk, warm female voice", "lyrics": LYRIC_LINES * (seconds // 8)}
        texts |= dict.fromkeys(("score", "melody"), BAR * (seconds // 2))
        return {name: torch.tensor(list(text.encode()), dtype=torch.uint8) for name, text in texts.items()} | {
            "codes": torch.randint(config.codebook_size, (item.frame_count,)),
            "latents": torch.randn(item.frame_count, config.latent_dim).half(),
        }

    settings = {"codebook_size": config.codebook_size, "latent_dim": config.latent_dim, "vae": {"files": {}}}
    items = [SimpleNamespace(name=str(index), stamp="", frame_count=count) for index, count in enumerate(frame_counts)]
    prepare(items, directory, settings, make_song, progress=False)


def count_forward_flops(model, song):
    """Matrix products of the layers and heads, and unmasked attention pairs. Padding is not counted."""
    config, token_count, slot_count = model.config, len(song.tokens), len(song.latents) + 2
    weight_count = sum(weight.numel() for weight in model.token_expert.parameters() if weight.ndim == 2)
    pair_count = token_count**2 / 2 + slot_count * (token_count + slot_count)
    attention_width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    code_count = int((song.targets >= config.vocabulary.music_end).sum())
    score_count = int((song.targets >= 0).sum()) - code_count
    head_products = code_count * model.code_head.weight.numel() + score_count * model.score_head.weight.numel()
    return 2 * weight_count * (token_count + slot_count) + 4 * pair_count * attention_width + 2 * head_products


def build_run(options, stage, recipe, frame_counts, scratch):
    from yue2 import YuE2Model
    from yue2.training import STAGES

    model_directory = options.checkpoints / "model"
    write_songs(scratch / "data", frame_counts, YuE2Model.read_config(YuE2Model.find(model_directory)))
    settings = {"trainer.accelerator": options.device, "trainer.devices": 1, "trainer.strategy": "auto"}
    settings |= {"trainer.logger": False, "data.workers": 0}
    settings |= {"model.mixture": {"no_planning": 0, "no_codes": 0, "direct": 0}}
    settings |= dict(setting.split("=", 1) for setting in options.set)
    return STAGES[stage].build(recipe, scratch / "data", scratch / "run", model_directory, settings=settings)


def run_steps(options, run, turn, result, on_step):
    """Train, and call `on_step(steps)` after each optimizer step, until it returns true and the process exits.

    The first step loads and compiles, and is not in `steps`. Its optimizer update waits for the event `turn`.
    """
    import torch
    from lightning import Callback

    from yue2.training import packed_attention
    from yue2.training.fused_operators import CompiledFunction

    def get_time():
        if options.device == "cuda":
            torch.cuda.synchronize()
        return perf_counter()

    class StepTimer(Callback):
        def __init__(self):
            self.steps, self.songs, self.shapes, self.last_time = [], [], set(), perf_counter()

        def on_train_start(self, *_):
            result["load_seconds"] = round(get_time() - self.last_time, 1)
            self.last_time = get_time()

        def on_before_optimizer_step(self, trainer, *_):
            if trainer.global_step == 0:
                result["first_step_seconds"] = round(get_time() - self.last_time, 1)
                turn.wait()

        def on_train_batch_end(self, trainer, task, outputs, batch, batch_index):
            self.songs += batch
            if (batch_index + 1) % trainer.accumulate_grad_batches:
                return
            seconds, pad = get_time() - self.last_time, packed_attention.round_up_to_bucket
            lengths = [(len(song.tokens), len(song.latents) + 2) for song in self.songs]
            shapes = {shape for n, m in lengths for shape in (pad(n), (pad(m), pad(n + m)))}
            step = SimpleNamespace(seconds=seconds, new_shapes=len(shapes - self.shapes))
            step.positions = sum(map(sum, lengths))
            step.flops = 3 * sum(count_forward_flops(task.model, song) for song in self.songs)
            self.steps += [step] * (trainer.global_step > 1)
            self.songs, self.shapes = [], self.shapes | shapes
            result["loss"] = round(float(trainer.callback_metrics["loss"]), 4)
            result["cudnn"] = packed_attention.can_use_cudnn(task.device, task.model.config)
            result["compiled"] = options.device == "cuda" and CompiledFunction.is_enabled
            if on_step(self.steps):
                exit_process(False)
            self.last_time = get_time()

    run.trainer.callbacks.append(StepTimer())
    run.fit(progress=False)


def get_peak_memory(options):
    import torch

    if options.device != "cuda":
        return {"peak_resident_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)}
    return {
        "peak_allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "peak_reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
        "allocator_retries": torch.cuda.memory_stats()["num_alloc_retries"],
    }


def start_profiler(options):
    from torch.profiler import ProfilerActivity, profile

    profiler = profile(activities=[ProfilerActivity.CUDA if options.device == "cuda" else ProfilerActivity.CPU])
    profiler.start()
    return profiler


def print_top_kernels(name, profiler, count=24):
    """Each as [milliseconds, calls, name]."""
    from collections import Counter

    from torch.autograd import DeviceType

    profiler.stop()
    events, milliseconds, calls = profiler.profiler.kineto_results.events(), Counter(), Counter()
    for event in [event for event in events if event.device_type() == DeviceType.CUDA] or events:
        milliseconds[event.name()] += event.duration_ns() / 1e6
        calls[event.name()] += 1

    def shorten(kernel):
        for prefix in ("void ", "at::native::", "(anonymous namespace)::", "elementwise_kernel"):
            kernel = kernel.replace(prefix, "")
        return kernel[:80]

    top = [[round(total), calls[kernel], shorten(kernel)] for kernel, total in milliseconds.most_common(count)]
    print_result(f"{name} profile", {"total_ms": round(milliseconds.total()), "kernels": top})


def measure_joint(options, turn, scratch):
    """The paper's recipe on rows of two songs, whose lengths differ. Recomputation does not count as work."""
    from random import Random

    random, longest, profilers = Random(0), options.song_seconds * FRAME_RATE, []

    def on_step(steps):
        if profilers:
            print_top_kernels("joint", profilers[0])
            return True
        if steps:
            shares = [round(step.flops / step.seconds / (1e12 * options.peak_tflops), 4) for step in steps]
            row_count = len(steps) * run.trainer.accumulate_grad_batches
            result.update(median_share_of_peak=median(shares), shares_of_peak=shares, **get_peak_memory(options))
            result["step_seconds"] = [round(step.seconds, 3) for step in steps]
            result["new_attention_shapes"] = [step.new_shapes for step in steps]
            result["positions_per_row"] = sum(step.positions for step in steps) // row_count
        if len(steps) < options.steps:
            return False
        print_result("joint", result)
        profilers.extend([start_profiler(options)] if options.profile else [])
        return not options.profile

    with report_result("joint") as result:
        frame_counts = [random.randint(longest * 9 // 10, longest) for _ in range(64)]
        run = build_run(options, "joint", "paper", frame_counts, scratch)
        run_steps(options, run, turn, result, on_step)
    exit_process(True)


def measure_lora(options, turn, scratch):
    """Timed steps without a memory limit, then two steps with the allocator limited to --lora-gib."""
    import torch

    def on_step(steps):
        if len(steps) == options.steps:
            result.update(step_seconds=round(median(step.seconds for step in steps), 3), **get_peak_memory(options))
            result["positions"] = steps[-1].positions
            if options.device == "cuda":
                torch.cuda.empty_cache()
                total_bytes = torch.cuda.get_device_properties(0).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, options.lora_gib * 2**30 / total_bytes))
                torch.cuda.reset_peak_memory_stats()
        if is_done := len(steps) == options.steps + 2:
            limited = {"limit_gib": options.lora_gib, "step_seconds": round(steps[-1].seconds, 3)}
            print_result("lora", result | {"with_limit": limited | get_peak_memory(options)})
        return is_done

    with report_result("lora") as result:
        run = build_run(options, "lora", "released", [options.lora_seconds * FRAME_RATE], scratch)
        run_steps(options, run, turn, result, on_step)
    exit_process(True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=("prepare", *PARTS), default=PARTS)
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints/synthetic"), help="8 GB, built once")
    parser.add_argument("--stage-data", type=Path, default=Path("checkpoints/stage-data.tar.xz"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--profile", action="store_true", help="list the top kernels of one more joint step")
    parser.add_argument("--steps", type=int, default=4, help="timed optimizer steps")
    parser.add_argument("--song-seconds", type=int, default=200, help="of the longest song in the joint recipe")
    parser.add_argument("--lora-seconds", type=int, default=180)
    parser.add_argument("--lora-gib", type=float, default=12)
    parser.add_argument("--peak-tflops", type=float, default=989, help="in bfloat16; the default is an H100's")
    parser.add_argument("--timeout", type=float, default=600, help="seconds after which a part's processes are ended")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="recipe settings of joint and lora")
    return parser.parse_args()


def join_processes(name, processes, timeout):
    """Returns whether all exited successfully within `timeout` seconds."""
    deadline = perf_counter() + timeout
    for process in processes:
        if not wait([process.sentinel], max(0, deadline - perf_counter())):
            process.kill()
        process.join()
        if process.exitcode < 0:
            print_result(name, {"error": f"timed out or crashed with signal {-process.exitcode}"})
    return not any(process.exitcode for process in processes)


def main():
    options, context, start_time = parse_options(), get_context("spawn"), perf_counter()
    if "prepare" in options.only or ("stages" in options.only and not options.stage_data.exists()):
        with report_result("prepare"):
            prepare_stage_data(options.stage_data)
    if {"lora", "joint"} & set(options.only) and not (options.checkpoints / "model/qwen.tiktoken").exists():
        import_module("synthetic").build(options.checkpoints)
    with TemporaryDirectory() as name:
        scratch, turns = Path(name), {part: context.Event() for part in PARTS}
        jobs = {
            "stages": [(run_stage_chain, chain, scratch / str(index)) for index, chain in enumerate(STAGE_CHAINS)],
            "lora": [(measure_lora, turns["lora"], scratch / "lora")],
            "joint": [(measure_joint, turns["joint"], scratch / "joint")],
        }
        processes = {
            part: [context.Process(target=target, args=(options, *arguments)) for target, *arguments in jobs[part]]
            for part in PARTS
            if part in options.only
        }
        for process in (process for group in processes.values() for process in group):
            process.start()
        succeeded = []
        for part, group in processes.items():
            turns[part].set()
            succeeded.append(join_processes(part, group, options.timeout))
    print_result("total_seconds", round(perf_counter() - start_time, 1))
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
