import threading

import numpy as np
import pytest

import aiocomm
from aiocomm import blocking
from tests.publishing.helpers import assert_equal, blank, train, weights


def test_the_snapshot_is_taken_within_the_call():
    sent = weights()
    with (
        blocking.Publisher() as publisher,
        blocking.Subscriber(publisher.address, name="server") as subscriber,
    ):
        publisher.wait_for_subscribers().result()
        into = blank(sent)
        for version in 1, 2, 3:
            expected = {name: array.copy() for name, array in sent.items()}
            published = publisher.publish(sent)
            train(sent, version)
            subscriber.ready().result()
            assert not published.done()
            assert subscriber.receive(into=into).result() is into
            assert_equal(into, expected)
            assert (published.result(), publisher.versions) == (["server"], {"server": version})
            assert publisher.version == subscriber.version == version


def test_an_iterator_runs_on_the_callers_thread():
    def pairs():
        yield "thread", np.array(threading.get_ident())

    with blocking.Publisher() as publisher, blocking.Subscriber(publisher.address) as subscriber:
        assert publisher.publish(pairs(), wait=0).result() == []
        assert next(iter(subscriber)) == {"thread": threading.get_ident()}


def test_bad_arguments_raise_at_once_cancelling_loses_nothing_and_closing_ends_waits():
    with blocking.Publisher() as publisher, blocking.Subscriber(publisher.address) as subscriber:
        with pytest.raises(TypeError, match="allow_pickle"):
            publisher.publish(range(3))
        with pytest.raises(TypeError, match="expected an array"):
            subscriber.receive(into={"w": object()})
        assert subscriber.receive().cancel()
        publisher.publish("kept", wait=0)
        assert subscriber.receive().result() == "kept"
        waiting = subscriber.receive()
    with pytest.raises(aiocomm.AbortedError, match="closed"):
        waiting.result()
