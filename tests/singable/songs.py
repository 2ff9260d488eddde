"""Small songs and a small vocabulary, with counts that are written here and not looked up."""

import re
from fractions import Fraction

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from yue2_score import Key, Meter, Note, Score, Section

SYLLABLES = {
    word: count
    for count, words in enumerate(
        (
            "the a and of i my in sun sea me light night day way love sing star go",
            "river morning away alone sunlight seaside again tonight singing",
            "remember beautiful melody",
            "celebration",
        ),
        1,
    )
    for word in words.split()
}
WORDS = [*SYLLABLES, "fire"]  # It has one syllable or two.

TWINKLE = """X:1
T:Twinkle
M:4/4
L:1/4
K:C
CCGG|AAG2|FFEE|DDC2|
"""
LINES = ["Sing the river to the sea,", "Bring the morning back to me."]
SUNG = TWINKLE + "w: Sing the riv- er to the sea, Bring the morn- ing back to me.\n"
TWINKLE_WORDS = "Twinkle, twinkle, little star,\nHow I wonder what you are"


def tiny_tokenizer():
    """With so few merges that most words take several tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"], **options)
    tokenizer.train_from_iterator([f" {word}" for word in WORDS], trainer)
    return tokenizer


def song(*sections):
    """Each section is (label, the number of notes in each phrase). A phrase is sixteenths or eighths in four bars."""
    notes, starts, bar = [], [], 0
    for label, lengths in sections:
        starts.append(Section(Fraction(4 * bar), label))
        for line, length in enumerate(lengths):
            notes += [
                Note(4 * bar + Fraction(at, 2), Fraction(1, 2), 60 + at * (line + 1) % 12) for at in range(length)
            ]
            bar += 4
        bar += not lengths
    return Score(100, [Meter(4, 4)] * bar, [Key(Fraction(0), "C")], notes, sections=starts)


def count(line):
    return sum(SYLLABLES[word] for word in re.findall(r"\w+", line.lower()))


def sections_of(lyrics):
    return [(tag, lines) for tag, *lines in (block.split("\n") for block in lyrics.split("\n\n"))]
