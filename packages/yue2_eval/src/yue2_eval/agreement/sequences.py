"""Ordered alignment: pairing the events of two sequences one to one, without crossings."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

Array = NDArray[Any]


def similarity(reference: Array, estimate: Array) -> float:
    """One minus the edit distance over the longer length (equation 18). Symbols are numbers from 0 to 255."""
    return Levenshtein.normalized_similarity(_text(reference), _text(estimate))


def partners(reference: Array, estimate: Array) -> Array:
    """(2, pairs): the indices of the symbols that a cheapest edit keeps or substitutes."""
    pairs = [
        pair
        for edit in Levenshtein.opcodes(_text(reference), _text(estimate))
        if edit.tag in ("equal", "replace")
        for pair in zip(range(edit.src_start, edit.src_end), range(edit.dest_start, edit.dest_end), strict=True)
    ]
    return np.array(pairs, int).reshape(-1, 2).T


def matches(reference: Array, estimate: Array) -> Array:
    """Those of the `partners` that are equal."""
    pairs = partners(reference, estimate)
    return pairs[:, reference[pairs[0]] == estimate[pairs[1]]]


def totals(gains: Iterable[Array], columns: int) -> Iterator[Array]:
    """Row i, column j: the most that an alignment of the first i and the first j events gains from its pairs."""
    yield (row := np.zeros(columns + 1))
    for gain in gains:
        above, row = row, row.copy()
        np.maximum(above[1:], above[:-1] + gain, out=row[1:])
        yield np.maximum.accumulate(row, out=row)


def best_total(gains: Iterable[Array], columns: int) -> float:
    return float(max(row[-1] for row in totals(gains, columns)))


def best_pairs(gains: Array) -> dict[int, int]:
    """Row → column, in an alignment that gains the most."""
    (row, column), table, pairs = gains.shape, list(totals(gains, gains.shape[1])), {}
    while row and column:
        if table[row][column] == table[row - 1][column]:
            row -= 1
        elif table[row][column] == table[row][column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            pairs[row] = column
    return pairs


def _text(symbols: Array) -> bytes:
    return symbols.astype(np.uint8).tobytes()
