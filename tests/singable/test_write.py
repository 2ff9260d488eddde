import dataclasses
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from singable import Lyricist, check, default_model, phrases
from singable.adapter import SHIPPED_FOLDER, Adapter, find, load_base
from singable.lexicon import Lexicon
from singable.search import Brief, Draft, Goal, Search, Taste
from tests.singable.songs import TWINKLE, WORDS, count, sections_of, song, tiny_tokenizer
from tests.support import assert_refused, run
from yue2_base import InputError
from yue2_score import Score

TOKENIZER = tiny_tokenizer()


def lexicon(words, line_break="\n"):
    return Lexicon(words, lambda texts: [TOKENIZER.encode(text).ids for text in texts], line_break)


class Stubborn:
    """A model that gives the same chances whatever has been written."""

    def __init__(self, chances):
        self.chances = np.asarray(chances, np.float32)[None]

    def start(self, lines):
        return self.chances

    def advance(self, drafts):
        return self.chances.repeat(len(drafts), 0)


@settings(max_examples=25)
@given(st.integers(1, 24), st.integers(0, 99), st.sampled_from([" /", "\n"]), st.sampled_from([0, -np.inf, np.nan]))
def test_a_line_has_its_syllables_whatever_the_model_wants(length, seed, line_break, spoilt):
    random = np.random.default_rng(seed)
    chances = -random.exponential(20, TOKENIZER.get_vocab_size())
    chances[random.random(len(chances)) < 0.5] = spoilt
    notes = phrases(song(("verse", [1])))[0]
    goal = Goal(type(notes)(notes * length), rhyme="the sea")
    line = Search(lexicon(WORDS, line_break), goal, Taste(beams=2, tries=2), random).line(Stubborn(chances), [])
    assert count(line) == length
    assert line.rstrip(",.?").split()[-1].lower() not in ("the", "a", "and", "of", "my")


def test_an_indifferent_model_is_led_to_the_beat_and_to_a_rhyme():
    def line(words, music, **goal):
        (notes,) = phrases(Score.from_abc(f"X:1\nM:4/4\nL:1/4\nK:C\n{music}"))
        search = Search(lexicon(words), Goal(notes, **goal), Taste(30, 30, whim=0), np.random.default_rng(0))
        return search.line(Stubborn(np.zeros(TOKENIZER.get_vocab_size())), []).lower().strip(",.?")

    assert line(["sun", "river", "away"], "CDEF|G4|").count("river") >= 1
    assert line(["sun", "river", "away"], "z3C|D4|") == "away"
    assert line(["sun", "river", "away"], "CDz2|") == "river"
    assert line(["sun", "day", "night", "sea"], "C4|", rhyme="the light") == "night"


def test_a_song_has_its_tags_and_counts_and_repeats_its_chorus(lyricist):
    plan = [("intro", []), ("verse", [5, 3]), ("chorus", [4, 6]), ("verse", [5, 3]), ("chorus", [4, 7])]
    lyrics = lyricist.write(song(*plan))
    sections = sections_of(lyrics)
    assert [(tag, list(map(count, lines))) for tag, lines in sections] == [(f"[{x.title()}]", n) for x, n in plan]
    assert sections[2][1][0] == sections[4][1][0]
    assert sections[1][1] != sections[3][1]
    assert check(song(*plan), lyrics).measures["line_length"] == 1


def test_the_seed_decides_the_words(lyricist):
    first, again, other = (lyricist.write(song(("verse", [6])), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_kept_lines_stay_and_the_rest_is_written(lyricist):
    score = song(("chorus", [4, 3, 5])).repeat("chorus")
    ((_, lines),) = sections_of(lyricist.write(score, keep="Hello, Zorp 3!\n?\n我爱你中国"))
    assert [lines[0], count(lines[1]), lines[2]] == ["Hello, Zorp 3!", 3, "我爱你中国"]
    assert lines[3:] == lines[:3]
    with pytest.raises(InputError, match='no phrase left for the kept line "go away"'):
        lyricist.write(song(("verse", [3])), keep="remember\ngo away")


def test_decoding_token_by_token_sees_what_training_sees(lyricist):
    model, melody, lines = lyricist.model, phrases(song(("verse", [3, 4]))), ["Sing, river,", "Seaside sunlight."]
    sources, places = model.prompter.sources([3, 4], (), melody)
    steps = model.prompter.steps(lines, places)
    with torch.inference_mode():
        hidden, _ = model.network.decode(torch.tensor([steps]), model.network.encode(torch.tensor([sources])))
        expected = model.output_layer(hidden[0]).log_softmax(-1)
    paragraph, done = model.begin(Brief(melody)), len(model.prompter.steps(lines[:1], places))
    paragraph.start([])
    chances, draft = paragraph.start(lines[:1]), Draft(model.lexicon().opening)
    search = Search(model.lexicon(), Goal(melody[1]), Taste(), None)
    for place in range(done, len(steps) - 1):
        np.testing.assert_allclose(chances[0, model.tokens], expected[place - 1], atol=1e-5)
        token = steps[place].token
        (base,) = (base for base, _ in search.options(draft) if token in base.node.children)
        draft = base._replace(node=base.node.children[token], token=token)
        chances = paragraph.advance([draft])


def test_mistakes_are_named(lyricist, bart_dir, lyricist_dir, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=default_model("rain")):
        lyricist.write(song(("verse", [3])), about="rain")
    with pytest.raises(InputError, match="not a BART"):
        load_base(str(lyricist_dir))
    monkeypatch.setattr("yue2_base.extras.find_spec", lambda name: name == "torch")
    with pytest.raises(InputError, match=r'needs transformers: pip install ".\[write\]"'):
        Lyricist.from_pretrained(lyricist_dir)


def test_an_adapter_that_lacks_a_tensor_is_refused(lyricist_dir, tmp_path):
    adapter = Adapter.read(find(lyricist_dir))
    del adapter.tensors["added.lengths.weight"]
    adapter.save(tmp_path)
    with pytest.raises(InputError, match="does not fit"):
        Lyricist.from_pretrained(tmp_path)


def test_the_shipped_adapter_is_small_and_has_its_card():
    assert json.loads((SHIPPED_FOLDER / "config.json").read_text())["base_model"] == "facebook/bart-base"
    assert (SHIPPED_FOLDER / "README.md").is_file()
    assert sum(path.stat().st_size for path in SHIPPED_FOLDER.iterdir()) <= 6e6


@pytest.mark.slow
def test_our_bart_is_that_of_transformers(bart_dir):
    from transformers import BartModel

    (ours, _), theirs = load_base(str(bart_dir)), BartModel.from_pretrained(bart_dir).eval()
    tokens = torch.arange(5, 25).view(2, 10)
    present = torch.arange(10) < torch.tensor([[10], [6]])
    hidden, _ = ours.decode(ours.shared(tokens[:, :7]), ours.memory(ours.encode(ours.shared(tokens), present)), present)
    torch.testing.assert_close(hidden, theirs(tokens, present, tokens[:, :7]).last_hidden_state)


@pytest.mark.slow
def test_any_chat_model_writes_exact_lines_on_a_topic(bart_dir, chat_dir):
    lyricist, score = dataclasses.replace(Lyricist.from_pretrained(chat_dir), taste=Taste(3)), song(("verse", [5, 8]))
    rain, snow = (lyricist.write(score, about=about) for about in ("rain", "the first snow of the year"))
    assert rain != snow
    assert check(score, rain).measures["line_length"] == check(score, snow).measures["line_length"] == 1
    with pytest.raises(InputError, match="neither an adapter nor an instruction-tuned model"):
        Lyricist.from_pretrained(bart_dir)


def test_the_command_refuses_before_it_loads(tmp_path):
    (tmp_path / "tune.abc").write_text(TWINKLE)
    result = run("singable", "write", "tune.abc", "--output", "tune.abc", "--model", "no/model", cwd=tmp_path)
    assert_refused(result, "already exists")
