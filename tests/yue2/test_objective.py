"""The training sequences and losses, against inference on the reference model."""

from collections import Counter
from functools import partial
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.engine.support import compute_forced_logits
from tests.support import assert_within
from tests.yue2.runners import compute_cached_velocity, create_runner
from tests.yue2.training_songs import prepared, song
from yue2 import SongRequest, YuE2Model, prompts
from yue2.config import Vocabulary
from yue2.inference.token_decoder import Phase
from yue2.protocol import INSTRUCTIONS
from yue2.tokenizer import Tokenizer
from yue2.training import objective, text
from yue2.training.examples import IGNORED, Draw, Mixture, SongExamples
from yue2.training.synthetic.tunes import compose
from yue2_base import InputError
from yue2_base.training.shards import Shards

PLAIN = {"melody_only": 0, "drop_style": 0, "drop_lyrics": 0, "drop_both": 0}


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    return Shards.open(prepared(tmp_path_factory.mktemp("songs"), range(5)))


@pytest.fixture(scope="module")
def model(model_dir):
    return YuE2Model.from_pretrained(model_dir, progress=False)


@pytest.fixture(scope="module")
def examples(songs, pipe):
    return SongExamples(songs, pipe.tokenizer, Mixture(**PLAIN), 1000, flow=True)


@pytest.fixture(scope="module")
def row(examples, songs):
    """One song for each of the four tasks."""
    draws = [Draw(songs[n], score, codes) for n, (score, codes) in enumerate([(1, 1), (0, 1), (1, 0), (0, 0)])]
    return examples.make(draws, np.random.default_rng(0))


def test_a_score_of_broken_phrases_is_performed_but_not_learned(songs, pipe, row):
    mixture = Mixture(**PLAIN, phrase_bars=4)
    assert all(mixture.learns(compose(Random(seed)).to_abc()) for seed in range(10))
    examples = SongExamples(songs, pipe.tokenizer, mixture, 1000, flow=True)
    one_bar = examples.example(Draw(songs[0], True, True), np.random.default_rng(0))
    is_code = row[0].targets >= pipe.tokenizer.vocabulary.music_end
    assert torch.equal(one_bar.tokens, row[0].tokens)
    assert torch.equal(one_bar.targets, row[0].targets.where(is_code, IGNORED))


def errors(model, row):
    hidden, context = objective.run_token_expert(model, row)
    flow_loss = objective.compute_flow_loss(row, objective.run_acoustic_expert(model, row, context)[0])
    return objective.compute_token_losses(model, row, hidden) | {"flow": flow_loss}


def test_each_task_predicts_its_own_spans_and_their_closing_markers(row, pipe):
    vocabulary = pipe.tokenizer.vocabulary
    scores = [[*pipe.tokenizer.encode(song(n).score.to_abc()), vocabulary.abc_end] for n in range(4)]
    codes = [[*(vocabulary.codes[code] for code in song(n).codes), vocabulary.music_end] for n in range(4)]
    for example, wanted in zip(row, [scores[0] + codes[0], codes[1], scores[2], []], strict=True):
        is_target = example.targets != IGNORED
        assert example.targets[is_target].tolist() == wanted == example.tokens.roll(-1)[is_target].tolist()
    plan = pipe.plan(song(0).style, song(0).lyrics, abc=song(0).score.to_abc())
    assert row[0].tokens.tolist() == plan.prefix + codes[0]
    assert row[1].tokens.tolist() == pipe.plan(song(1).style, song(1).lyrics, cot="off").prefix + codes[1]


def test_the_training_pass_gives_the_logits_and_velocities_of_inference(model, row):
    hidden, context = objective.run_token_expert(model, row)
    velocities = objective.run_acoustic_expert(model, row, context)[0].split([len(example.latents) for example in row])
    for example, states, velocity in zip(row, hidden.split(context.lengths), velocities, strict=True):
        with torch.inference_mode():
            tokens, noisy = example.tokens.tolist(), torch.lerp(example.latents, example.noise, example.time)
            assert_within(velocity, compute_cached_velocity(model, tokens, noisy, example.time), 1e-4)
            for phase, head in {Phase.SCORE: model.score_head, Phase.CODES: model.code_head}.items():
                decoded_logits = compute_forced_logits(create_runner(model), tokens[:-9], tokens[-9:], phase)
                assert_within(head(states[-9:]), decoded_logits, 1e-4)


def test_packed_songs_give_the_losses_of_separate_ones(model, row):
    with torch.no_grad():
        separate = [errors(model, [example]) for example in row]
        for name, (total, count) in errors(model, row).items():
            assert total.item() == pytest.approx(sum(each[name][0].item() for each in separate), rel=1e-5)
            assert count == sum(each[name][1] for each in separate) > 0


def test_no_token_sees_a_latent_and_no_song_another(model, row):
    row = [example._replace(latents=example.latents.clone().requires_grad_()) for example in row]
    latents = [example.latents for example in row]
    hidden, context = objective.run_token_expert(model, row)
    first = objective.run_acoustic_expert(model, row, context)[0][: len(latents[0])]
    assert torch.autograd.grad(hidden.sum(), latents, allow_unused=True, retain_graph=True) == (None,) * 4
    own, *others = torch.autograd.grad(first[0].sum(), latents)
    assert own.abs().sum(1).all()  # The first frame sees the later ones.
    assert not any(gradient.any() for gradient in others)


@pytest.mark.slow
def test_chunks_and_checkpointing_leave_the_gradients_unchanged(model_dir, row, monkeypatch):
    gradients = []
    for saves_memory in (False, True):
        model = YuE2Model.from_pretrained(model_dir, progress=False)
        monkeypatch.setattr(objective, "CHUNK_LOGITS", 2**22 if saves_memory else 2**40)
        for layer in [*model.token_expert.layers, *model.acoustic_expert.layers] * saves_memory:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        sum(total / count for total, count in errors(model, row[:2]).values()).backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    assert_within(gradients[0]["score_head.weight"], gradients[1]["score_head.weight"], 1e-5)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_the_cross_entropy_is_that_of_the_head_which_sampling_uses(model, row):
    with torch.no_grad():
        logits, _ = model(row[1].tokens, row[1].latents, 0.5)
        first, is_target = model.config.vocabulary.music_end, row[1].targets != IGNORED
        wanted = F.cross_entropy(logits[is_target, first:], row[1].targets[is_target] - first, reduction="sum")
        assert errors(model, row[1:2])["codes"][0].item() == pytest.approx(wanted.item(), rel=1e-5)


def test_an_epoch_packs_each_song_once_within_the_context_at_the_stated_shares(songs, pipe):
    mixture = Mixture(melody_only=0.3, drop_style=0.1, drop_lyrics=0.2, drop_both=0.3)
    examples, random, seen = SongExamples(songs, pipe.tokenizer, mixture, 300, flow=True), np.random.default_rng(0), []
    for _ in range(120):
        rows = examples.epoch(random)
        assert sorted(draw.song.name for row in rows for draw in row) == list("01234")
        for row in rows:
            made = examples.make(row, random)
            assert sum(len(example.tokens) + len(example.latents) + 2 for example in made) <= 300
            seen += [
                (draw, pipe.tokenizer.decode(each.tokens.tolist()), len(row))
                for draw, each in zip(row, made, strict=True)
            ]
    shares = Counter((draw.score, draw.codes) for draw, _, _ in seen)
    assert [count / 600 for count in shares.values()] == pytest.approx([0.25] * 4, abs=0.06)
    assert max(together for *_, together in seen) > 2
    planned = [words for draw, words, _ in seen if draw.score]
    assert all(('"Am"' in words) != (INSTRUCTIONS["melody"] in words) for words in planned)
    assert np.mean(['"Am"' in words for words in planned]) == pytest.approx(0.7, abs=0.07)
    dropped = [("[Tags]\n\n" in words, "[Lyrics]\n\n" in words, "[Tags]" not in words) for _, words, _ in seen]
    assert np.mean(dropped, axis=0) == pytest.approx([0.1, 0.2, 0.3], abs=0.05)


@pytest.mark.parametrize("score", [True, False])
def test_dropping_both_conditions_gives_the_prompt_of_guidance(songs, pipe, score):
    examples = SongExamples(songs, pipe.tokenizer, Mixture(**PLAIN | {"drop_both": 1}), 1000, flow=True)
    ids = pipe.tokenizer.encode(song(0).score.to_abc()) * score
    negative = prompts.build_negative_prefix(SongRequest("", "", "full" if score else "off"), pipe.tokenizer, ids)
    tokens = examples.example(Draw(songs[0], score, True), np.random.default_rng(0)).tokens
    assert tokens[: -len(song(0).codes) - 1].tolist() == negative


def test_songs_too_long_for_the_context_are_named(songs, pipe):
    with pytest.raises(InputError, match="no song fits the context of 50; the shortest needs"):
        SongExamples(songs, pipe.tokenizer, Mixture(), 50, flow=True)


def test_a_learned_tokenizer_shortens_its_texts_and_still_writes_any_other():
    score = song(0).score.to_abc()
    tokenizer = Tokenizer(text.learned([score], 290), Vocabulary(290, 1))
    assert len(tokenizer.encode(score)) < 0.7 * len(score)
    assert tokenizer.decode(tokenizer.encode("夜曲 ♪ <abc>")) == "夜曲 ♪ <abc>"
