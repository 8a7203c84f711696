import dataclasses
import io
import json
import types

import numpy as np
import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_advdetect import digits
from keras_advdetect.data import InputSpec
from keras_advdetect.data.sketches import Sketcher
from keras_advdetect.data.traffic import CleanTraffic
from keras_advdetect.guard import Card
from keras_advdetect.serving import Cause, History
from keras_advdetect.serving import history as history_module
from keras_advdetect.serving.index import SCALE, Index, entry_type
from tests.redis_server import Redis

IMAGES, LABELS = digits.load()
X = IMAGES[5999]
NONE, DETECTOR, CLASS_CHANGE, RETRY = Cause.NONE, Cause.DETECTOR, Cause.CLASS_CHANGE, Cause.RETRY


@pytest.fixture(scope="module")
def card():
    """The history needs no model, so the labels stand in for its classes."""
    spec, zeros = InputSpec((28, 28, 1), "float32", (0, 1)), np.zeros(1000)
    outputs = {"class_id": LABELS[:1000], "score": zeros, "reconstruction_error": zeros}
    return Card(spec, (), (), 0.2, traffic=CleanTraffic.measure(spec, IMAGES[:1000], outputs))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture
def url(store):
    redis.Redis.from_url(store.url).flushall()
    return store.url


@pytest.fixture(params=["memory", "redis"])
def send(request, card):
    """Sends one query. With Redis, the queries go to two replicas in turn."""
    if request.param == "memory":
        replicas = [History(card)]
    else:
        replicas = [History(card, request.getfixturevalue("url")) for _ in range(2)]

    def to_next(image, class_id, flagged=False):
        replicas.reverse()
        return ask(replicas[0], image, class_id, flagged)

    return to_next


@pytest.fixture
def clock(monkeypatch):
    now = types.SimpleNamespace(seconds=1e9)
    monkeypatch.setattr(history_module, "time", types.SimpleNamespace(time=lambda: now.seconds))
    return now


def ask(history, image, class_id, flagged=False):
    return history.causes(image[None], [class_id], [flagged])[0]


def noisy(image, level, seed=0):
    return np.clip(image + np.random.default_rng(seed).normal(0, level / 255, image.shape), 0, 1).astype(np.float32)


def as_jpeg(image):
    Image.fromarray(np.uint8(255 * image[..., 0])).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.float32(Image.open(file))[..., None] / 255


def test_a_near_image_with_another_class_is_flagged(send):
    assert send(X, 1) == NONE
    for variant in (noisy(X, 8), X[:, ::-1], 0.6 * X + 0.2, np.where(np.arange(28)[:, None] == 0, np.nan, X)):
        assert send(variant, 2) != NONE
    assert send(IMAGES[0], 2) == NONE


def test_a_retry_of_a_flagged_image_is_flagged(send):
    assert send(X, 1, flagged=True) == DETECTOR
    assert [send(each, 1) for each in (X, noisy(X, 2), noisy(X, 24))] == [RETRY] * 3


def test_copies_keep_the_first_answer_whatever_came_between(send):
    assert [send(X, 1), send(noisy(X, 2), 1, flagged=True), send(noisy(X, 8), 2)] == [NONE, DETECTOR, CLASS_CHANGE]
    assert {send(copy, 1) for copy in (X, as_jpeg(X), *(noisy(X, 4, seed) for seed in range(20)))} == {NONE}


def test_a_chain_of_copies_carries_no_pass(card):
    history, far = History(card), noisy(X, 32)
    assert [ask(history, far, 2), ask(history, X, 1)] == [NONE, CLASS_CHANGE]
    steps = [ask(history, far + share * (X - far), 2) for share in np.linspace(0, 1, 20)]
    assert steps[1] == NONE and NONE not in steps[-5:]


def test_rows_see_the_rows_before_them_and_copies_take_no_room(card):
    history = History(card)
    assert history.check(np.stack([X, X, X]), [1, 2, 1], [False] * 3).tolist() == [False, True, False]
    assert len(history) == 2
    assert history.check(IMAGES[:0], [], []).shape == (0,)


def test_clean_images_are_rarely_flagged(card):
    history, flags = History(card), np.arange(len(IMAGES)) % 100 == 0
    history.add(IMAGES[:4000], LABELS[:4000], flags[:4000])
    assert (history.check(IMAGES[4000:], LABELS[4000:], flags[4000:]) & ~flags[4000:]).mean() <= 0.002


def test_entries_expire_unless_a_passed_picture_keeps_coming(card, clock):
    history = History(card, ttl=100)
    history.check(np.stack([X, IMAGES[0]]), [1, 1], [False, True])
    clock.seconds += 60
    assert [ask(history, X, 1), ask(history, IMAGES[0], 1)] == [NONE, RETRY]
    clock.seconds += 60
    assert [ask(history, X, 2), ask(history, IMAGES[0], 1)] == [CLASS_CHANGE, NONE]
    clock.seconds += 101
    history.refresh()
    assert len(history) == 0 and not history._index.entries["outline"].any()


def test_only_a_flood_of_distinct_images_pushes_entries_out(card):
    history = History(card, capacity=50)
    ask(history, X, 1)
    history.check(IMAGES[[0] * 100], [0] * 100, [False] * 100)
    assert (ask(history, X, 2), history.pushed_out) == (CLASS_CHANGE, 0)
    history.check(IMAGES[1:51], LABELS[1:51], [False] * 50)
    assert (len(history), history.pushed_out, ask(history, X, 2)) == (50, 3, NONE)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.lists(st.integers(0, 60), max_size=6))
def test_the_index_finds_exactly_the_newest_entries(capacity, batches):
    index, outlines = Index(entry_type(83), capacity, 10), np.random.default_rng(0).normal(0, 0.11, (sum(batches), 83))
    entries = np.zeros(len(outlines), index.entries.dtype)
    entries["time"], entries["class_id"], entries["outline"] = 1, np.arange(len(entries)), np.round(SCALE * outlines)
    for batch in np.split(entries, np.cumsum(batches)):
        index.add(batch)
    found = [
        row
        for row, each in enumerate(outlines)
        if row in index.entries["class_id"][index.candidates(each[None], 0.2, 2)]
    ]
    assert found == list(range(len(entries)))[-capacity:] and len(index) == len(found)


@pytest.mark.parametrize("shape", [(28, 28), (5, 7, 1), (32, 48, 3), (16, 16, 4)])
def test_sketches_keep_distances_and_mirror_images(shape):
    images = np.random.default_rng(0).integers(20, 235, (40, *shape)).astype(np.uint8)
    sketcher = Sketcher(InputSpec(shape, "uint8", (0, 255)), "00" * 32)
    (outlines, checksums), mirrored = sketcher(images), sketcher(images[:, :, ::-1])
    np.testing.assert_allclose(outlines[:, 1], mirrored.outlines[:, 0], atol=1e-4)
    moved = sketcher(images + np.random.default_rng(1).choice([-8, 8], images.shape)).checksums
    assert 255 * np.linalg.norm(moved - checksums, axis=1).mean() == pytest.approx(8, rel=0.1)


def test_the_card_carries_what_the_history_needs(card):
    loaded = Card.from_dict(json.loads(json.dumps(card.to_dict())))
    assert History(loaded).radius == History(card).radius > card.traffic.radius(10**6)
    with pytest.raises(ValueError, match="Run `calibrate`"):
        History(dataclasses.replace(card, traffic=None))


def test_bad_arguments_are_named(card):
    for options, message in (({"store": "disk"}, "redis://"), ({"capacity": 0}, "capacity=0"), ({"ttl": -1}, "ttl=-1")):
        with pytest.raises(ValueError, match=message):
            History(card, **options)
    with pytest.raises(ValueError, match="N classes"):
        History(card).check(IMAGES[:3], [1, 2], [False] * 3)


def test_redis_is_bounded_expires_and_holds_no_pictures(card, url):
    history, client = History(card, url, capacity=30, ttl=500), redis.Redis.from_url(url)
    for rows in (slice(40), slice(40, 50)):
        history.check(IMAGES[rows], LABELS[rows], np.zeros_like(LABELS[rows]))
    (key,) = client.keys()
    assert client.xlen(key) == 30 and 0 < client.ttl(key) <= 500
    assert max(len(fields[b"entry"]) for _, fields in client.xrange(key)) < X.size / 4
    newcomer = History(card, url)
    assert [ask(newcomer, IMAGES[row], 99) for row in (0, 49)] == [NONE, CLASS_CHANGE]


def test_replicas_that_judge_at_the_same_moment_see_each_other(card, url, monkeypatch):
    first, second, third = (History(card, url) for _ in range(3))
    judge = second._judge
    monkeypatch.setattr(second, "_judge", lambda *args: (ask(first, X, 1), judge(*args))[1])
    assert ask(second, noisy(X, 8), 2) == CLASS_CHANGE
    assert ask(third, noisy(X, 8), 2) == RETRY


def test_nothing_passes_while_redis_is_down_or_full(card, store, url):
    history = History(card, url)
    ask(history, X, 1)
    with store.stopped():
        for call in (lambda: ask(history, X, 1), lambda: History(card, url.replace("//", "//:secret@"))):
            with pytest.raises(ConnectionError, match="Redis at 127.0.0.1") as error:
                call()
            assert "secret" not in str(error.value)
    client = redis.Redis.from_url(url)
    client.config_set("maxmemory", 1)
    with pytest.raises(ConnectionError, match="maxmemory"):
        ask(history, IMAGES[0], 1)
    client.config_set("maxmemory", 0)
    assert [ask(history, X, 2), ask(History(card, url), IMAGES[0], 2)] == [CLASS_CHANGE] * 2
