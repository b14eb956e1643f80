"""The items' descriptions, as the numbers of their words."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesmf.runtime.threads import blocks

MAX_WORDS = 300
MAX_VOCABULARY = 8000
MAX_DOCUMENT_SHARE = 0.5

BLANK = 0
"""The word that pads a description at its end."""


def encode(texts: Sequence[Sequence[str]], learned: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Return each text as numbers from 1, and the size of the vocabulary with `BLANK`.

    Only the texts that are ``learned`` from choose the vocabulary, since no other word's vector
    would be trained. A word of one text alone could only memorise it, and is left out.
    """
    sources = [text for text, used in zip(texts, learned, strict=True) if used and len(text)]
    counts = Counter(word for text in sources for word in dict.fromkeys(text))
    most = max(MAX_DOCUMENT_SHARE * len(sources), 2)
    words = [word for word, count in counts.most_common() if 2 <= count <= most][:MAX_VOCABULARY]
    numbers = {word: number for number, word in enumerate(words, BLANK + 1)}
    documents = [[numbers[word] for word in text if word in numbers][:MAX_WORDS] for text in texts]
    return [np.array(each, np.int32) for each in documents], len(words) + 1


class Batch(NamedTuple):
    """Some documents, padded to one length.

    ``words`` are their distinct words. A window starts at each position; ``mask`` is 1 for those
    that start in the document, or at the start of an empty one. ``windows`` has a matrix for each
    width, with a row for each (document, position) and a column for each (word, offset).
    """

    members: np.ndarray
    words: np.ndarray
    mask: np.ndarray
    windows: list[sparse.csr_matrix]


def batch(documents: list[np.ndarray], members: np.ndarray, widths: Sequence[int]) -> Batch:
    lengths = np.array([max(len(documents[at]), 1) for at in members])
    padded = np.full((len(members), lengths.max() + max(widths) - 1), BLANK)
    for row, at in zip(padded, members, strict=True):
        row[: len(documents[at])] = documents[at]
    words, slots = np.unique(padded, return_inverse=True)
    windows = []
    for width in widths:
        each = np.lib.stride_tricks.sliding_window_view(slots, width, axis=1)[:, : lengths.max()]
        columns = (each * width + np.arange(width)).ravel()
        starts = np.arange(0, len(columns) + 1, width)
        entries = np.ones(len(columns), np.float32), columns, starts
        windows.append(sparse.csr_matrix(entries, (len(starts) - 1, len(words) * width)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    return Batch(members, words, mask.astype(np.float32), windows)


def by_length(
    documents: list[np.ndarray], members: np.ndarray, size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Deal ``members`` into groups of like length, which waste little on padding, at random."""
    lengths = np.array([len(documents[at]) for at in members])
    ordered = members[np.argsort(lengths + 3 * rng.random(len(members)))]
    runs = blocks(len(members), size)
    return [ordered[runs[at]] for at in rng.permutation(len(runs))]
