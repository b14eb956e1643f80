"""The networks, against the same sums written for one document and one position at a time."""

import numpy as np
import pytest
from scipy.special import softmax

from bayesmf.baselines import network
from bayesmf.baselines.network import Capsules, Convolutional

# One is empty, one is shorter than a window, and one repeats a phrase.
DOCUMENTS = [np.array(x, int) for x in ([], [4], [1, 2, 3, 1, 2, 3, 1, 2, 3], [5, 6, 2, 4, 1])]
ENCODERS = [
    Convolutional(widths=(2, 3), filters=4, embedding=5),
    Capsules(filters=4, embedding=5, capsules=3, dimensions=2),
]


def responses(weights, document, width):
    padded = [*document, *[0] * width]
    filters = np.split(weights[f"filters_{width}"], width, axis=1)
    sums = [
        sum(weights["words"][padded[at + k]] @ filters[k] for k in range(width))
        for at in range(max(len(document), 1))
    ]
    return np.maximum(sums + weights[f"filter_bias_{width}"], 0)


def squash(vector):
    length = np.linalg.norm(vector)
    return vector * length / (1 + length**2)


def encoded(encoder, weights, document):
    if isinstance(encoder, Convolutional):
        return np.concatenate([responses(weights, document, x).max(0) for x in encoder.widths])
    primary = map(squash, responses(weights, document, 3))
    votes = np.array([np.split(x @ weights["votes"], encoder.capsules) for x in primary])
    logits = np.zeros(votes.shape[:2])
    for _ in range(3):
        sums = np.einsum("pc,pcd->cd", softmax(logits, axis=1), votes) / np.sqrt(len(votes))
        capsules = np.array([squash(x) for x in sums])
        logits += np.einsum("pcd,cd->pc", votes, capsules)
    return capsules.ravel()


def outputs(encoder, weights, kept=1):
    vectors = np.array([encoded(encoder, weights, document) for document in DOCUMENTS])
    hidden = np.tanh(vectors @ weights["hidden"] + weights["hidden_bias"])
    return hidden * kept @ weights["output"] + weights["output_bias"]


@pytest.fixture(params=ENCODERS, ids=lambda encoder: type(encoder).__name__)
def encoder(request):
    return request.param


@pytest.fixture
def net(encoder):
    rng = np.random.default_rng(0)
    net = network.Network(encoder, DOCUMENTS, 7, 3, rng)
    for weight in net.weights.values():
        weight[:] = rng.normal(0, 0.5, weight.shape)
    return net


def test_the_outputs_do_not_depend_on_the_batch(encoder, net, monkeypatch):
    expected = outputs(encoder, net.weights)
    np.testing.assert_allclose(net.outputs(), expected, atol=1e-4)
    monkeypatch.setattr(network, "BATCH_SIZE", 1)
    np.testing.assert_allclose(net.outputs(), expected, atol=1e-4)


def test_every_gradient_matches_finite_differences(encoder, net):
    rng = np.random.default_rng(1)
    kept, targets, importance = (rng.random((4, x), np.float32) for x in (network.HIDDEN, 3, 3))
    batch = network.batch(DOCUMENTS, np.arange(4), encoder.widths)
    assert batch.words.tolist() == list(range(7))
    gradients = network.graphs(encoder)[1](
        *net.weights.values(), batch.mask, *batch.windows, kept, targets, importance
    )
    weights = {name: x.astype(float) for name, x in net.weights.items()}

    def loss(name, step):
        moved = outputs(encoder, weights | {name: weights[name] + step}, kept)
        return np.sum(importance * (moved - targets) ** 2) / 2

    for name, gradient in zip(weights, gradients, strict=True):
        for direction in rng.normal(size=(3, *gradient.shape)):
            slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
            assert np.sum(gradient * direction) == pytest.approx(slope, rel=2e-3), name


def test_an_epoch_learns_only_from_documents_of_some_importance(net):
    before, targets = net.weights["words"].copy(), np.ones((4, 3))
    error = np.abs(net.outputs()[2] - 1).sum()
    for _ in range(10):
        net.train(targets, targets * [[0], [0], [1], [0]])
    assert (net.weights["words"][1:4] != before[1:4]).any()
    np.testing.assert_array_equal(net.weights["words"][4:], before[4:])
    assert np.abs(net.outputs()[2] - 1).sum() < error


def test_the_vocabulary_is_of_words_that_some_but_not_most_learned_texts_share(monkeypatch):
    texts = ["the war war film", "the film", "the spy war", "the end", "", "spy film noir war"]
    texts, learned = [text.split() for text in texts], np.arange(6) < 5
    encoded, size = network.number_words(texts, learned)
    assert ([x.tolist() for x in encoded], size) == ([[1, 1, 2], [2], [1], [], [], [2, 1]], 3)
    monkeypatch.setattr(network, "MAX_WORDS", 2)
    assert network.number_words(texts, learned)[0][0].tolist() == [1, 1]
