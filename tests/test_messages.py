"""What can go wrong with send, recv_, and the collectives that have a root."""

import threading

import numpy as np
import pytest

import engine
from support.backends import job_on

ONES = np.ones(3)


def test_bad_arguments_take_no_place_in_the_order(pair):
    @pair.run
    def _(rank, size):
        peer = 1 - rank
        for error, words, call in [
            (ValueError, "cannot exchange a message with rank 2", lambda: engine.send(ONES, 2)),
            (ValueError, "cannot exchange a message with rank -1", lambda: engine.recv_(ONES.copy(), -1)),
            (TypeError, "must be an integer, not str", lambda: engine.send(ONES, "1")),
            (TypeError, "tag must be an integer", lambda: engine.send(ONES, peer, tag=1.5)),
            (ValueError, "read-only", lambda: engine.recv_(b"abc", peer)),
            (ValueError, "Adasum is for allreduce", lambda: engine.reduce(ONES, 0, op=engine.Adasum)),
            (ValueError, "root_rank is 2", lambda: engine.gather(ONES, 2)),
            (ValueError, "scatter: 3 rows cannot be divided", lambda: engine.scatter(ONES, rank)),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert engine.send(b"abc", 1) is None if rank == 0 else engine.recv_(bytearray(3), 0) == b"abc"


def test_ranks_that_disagree_are_told_how(pair):
    @pair.run
    def _(rank, size):
        message = r"message from rank 0 to rank 1, tag 4, number 1: .* rank 0 has \(3,\), rank 1 has \(4,\)"
        for words, call in [
            (message, lambda: engine.recv_(np.ones(4), 0, 4) if rank else engine.send(ONES, 1, 4)),
            ("reduce 'r'.* root 0, rank 1 has root 1", lambda: engine.reduce(ONES, rank, name="r")),
            (
                "rank 0 has gather, rank 1 has scatter",
                lambda: (engine.scatter if rank else engine.gather)(ONES, 0),
            ),
        ]:
            with pytest.raises(engine.MismatchError, match=words):
                call()
        assert engine.recv_(np.zeros(3), 0, 4)[0] == 1 if rank else engine.send(ONES, 1, 4) is None


def test_threads_with_a_tag_each(trio):
    @trio.run
    def _(rank, size):
        received = {}

        def serve(tag):
            if rank:
                return [engine.send(np.full(2, 100 * rank + number), 0, tag) for number in range(20)]
            received[tag] = [engine.recv_(np.zeros(2, int), engine.probe(tag), tag)[0] for _ in range(40)]

        threads = [threading.Thread(target=serve, args=(tag,)) for tag in range(3)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        assert len(received) == (0 if rank else 3)
        for values in received.values():
            assert sorted(values, key=lambda value: value // 100) == [*range(100, 120), *range(200, 220)]


@pytest.mark.parametrize(("backend", "ranks"), [("shm", 3), ("gloo", "aab"), ("openmpi", 3)])
def test_a_receiver_learns_that_its_sender_has_gone(backend, ranks):
    def check(rank, size):
        if rank == 2:
            engine.send(ONES, 0)
            engine.shutdown()
        elif rank == 0:
            engine.recv_(ONES.copy(), 2)
            with pytest.raises(engine.PeerError, match="rank 2 has left"):
                engine.recv_(ONES.copy(), 2)

    with job_on(backend, ranks) as job:
        job.run(check, timeout=20)
