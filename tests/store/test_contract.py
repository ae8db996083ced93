"""What the rest of the package counts on, from either store."""

import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from flask_questpie_mcp.config import Settings
from flask_questpie_mcp.store import open_store
from flask_questpie_mcp.store.memory import parse_rates
from tests.support.waiting import PATIENCE, eventually

ODD_TEXT = "é \r\n\0*{}:'\"\ud800"


def store_at(uri, **config):
    return open_store(Settings.from_config({"MCP_STORAGE_URI": uri} | config, "demo"))


@pytest.fixture
def store(storage_uri):
    return store_at(storage_uri)


def test_permits_are_atomic(store):
    """However many race for a bucket, exactly its limit get a permit."""
    with ThreadPoolExecutor(16) as pool:
        taken = list(pool.map(lambda _: store.acquire(ODD_TEXT, 5), range(200)))

    assert len(releases := list(filter(None, taken))) == 5

    for release in [*releases, store.acquire("another", 5)]:
        release()


def test_a_permit_returns_once(store):
    """Returning a permit twice frees no other."""
    first, second = store.acquire("ann", 2), store.acquire("ann", 2)
    first()
    first()
    third = store.acquire("ann", 2)
    assert store.acquire("ann", 2) is None
    second()
    third()


def test_records(store):
    """A write changes the fields that it names, and keeps any text as it is."""
    assert store.read(ODD_TEXT) == {}
    store.write(ODD_TEXT, {"a": "1", "b": "2", ODD_TEXT: ODD_TEXT})
    store.write(ODD_TEXT, {"a": None, "b": "", "absent": None})
    assert store.read(ODD_TEXT) == {"b": "", ODD_TEXT: ODD_TEXT}


def test_records_expire(store):
    """A record with a time to live goes whole, and others stay."""
    store.write("kept", {"a": "1"})
    store.write("long", {"a": "1"}, ttl=3600)
    store.write("brief", {"a": "1"})
    store.write("brief", {"b": "2"}, ttl=0.05)
    eventually(lambda: store.read("brief") == {})
    assert store.read("kept") == store.read("long") == {"a": "1"}


def test_topics(store):
    """A listener hears its own topic, in order, from subscribing until it stops."""
    heard = queue.SimpleQueue()
    stop = store.subscribe("a", heard.put)
    stop_last = store.subscribe("last", heard.put)

    for topic, message in [("a", b"\xff\0"), ("a:b", b"no"), ("a", b"")]:
        store.publish(topic, message)

    assert [heard.get(timeout=PATIENCE) for _ in range(2)] == [b"\xff\0", b""]
    stop()
    store.publish("a", b"no")
    store.publish("last", b"end")
    assert heard.get(timeout=PATIENCE) == b"end"
    stop_last()


def test_databases_share_no_topic(redis):
    """Apps that differ only in their database number don't hear each other."""
    own, other = store_at(redis.uri), store_at(redis.uri.removesuffix("0") + "1")
    heard = queue.SimpleQueue()
    stop = own.subscribe("a", heard.put)
    other.publish("a", b"other")
    own.publish("a", b"own")
    assert heard.get(timeout=PATIENCE) == b"own"
    stop()


def test_broken_listener(store, caplog):
    """A listener that raises is logged, and the others still hear."""
    heard = queue.SimpleQueue()
    stops = [store.subscribe("a", each) for each in (lambda _: 1 / 0, heard.put)]
    store.publish("a", b"1")
    assert heard.get(timeout=PATIENCE) == b"1"
    assert "ZeroDivisionError" in caplog.text

    for stop in stops:
        stop()


def test_rate_windows(storage_uri):
    """A window opens again, and calls that the shorter one refused cost nothing."""
    rates = parse_rates("2/hour; 1/second")
    throttle = partial(store_at(storage_uri).throttle, "ann", rates)
    assert throttle() is None
    eventually(lambda: throttle() is None)
    assert 3500 < eventually(lambda: (w := throttle()) > 1 and w) <= 3600
