"""The ranks' messages, with threads for ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from plain_keys import key

from lightning_logfix import LogFixError
from lightning_logfix._audit.report.finding_log import FindingLog
from lightning_logfix._sync.exchange import Exchange
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.rank_message_topics import Topic


class ThreadCollectives:
    """Like a real all-gather, it needs all ranks, and tensors of one size."""

    device = torch.device("cpu")

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.calls = rank, len(slots), 0
        self._slots, self._barrier = slots, barrier

    def gather(self, tensor):
        self.calls += 1
        self._slots[self.rank] = tensor
        self._barrier.wait()
        gathered = torch.stack(self._slots)
        self._barrier.wait()
        return gathered

    def gather_for_checkpoint(self, tensor):
        gathered = self.gather(tensor)
        return gathered if self.rank == 0 else None

    def is_connected(self):
        return True


def on_threads(program, size=2):
    """Each rank's result of `program(rank)`, or its LogFixError."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=30)

    def run(index):
        collectives, keys = ThreadCollectives(index, slots, barrier), KeyTable(index)
        findings = FindingLog({}, index, (), lambda finding: None)
        exchange = Exchange(collectives, keys, findings)
        try:
            return program(
                SimpleNamespace(index=index, exchange=exchange, collectives=collectives, keys=keys, findings=findings)
            )
        except LogFixError as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def noise(length):
    """Bytes that compression cannot shorten."""
    return random.Random(length).randbytes(length)


@pytest.mark.parametrize("lengths", [(0, 0), (1, 30, 500), (10, 100_000), (3_000_000, 10, 50_000)], ids=str)
def test_every_rank_gets_every_body_whole_and_in_rank_order(lengths):
    bodies = [(rank, noise(length)) for rank, length in enumerate(lengths)]
    received = on_threads(lambda rank: rank.exchange.send(Topic.WRITE, bodies[rank.index]), len(lengths))
    assert [each == bodies for each in received] == [True] * len(lengths)


def test_no_length_around_the_first_collectives_capacity_loses_a_byte():
    def program(rank):
        return rank.exchange.send(Topic.WRITE, body[: length * rank.index])[1], rank.collectives.calls

    body, calls = noise(2**14), set()
    for length in range(2**14 - 300, 2**14):
        (received, count), _ = on_threads(program)
        assert received == body[:length]
        calls.add(count)
    assert calls == {1, 2}  # the lengths lay on both sides of it


def test_a_large_message_takes_two_collectives_and_the_next_like_it_one():
    def program(rank):
        calls = []
        for length in (10, 100_000, 100_000, 10):
            rank.exchange.send(Topic.WRITE, noise(length * rank.index))
            calls.append(rank.collectives.calls)
        return calls

    assert on_threads(program) == [[1, 3, 4, 5]] * 2


@pytest.mark.parametrize("length", [10, 100_000])
def test_ranks_at_different_points_all_learn_who_was_where(length):
    def program(rank):
        rank.exchange.send(Topic.WRITE, None)
        rank.exchange.send(Topic.CHECKPOINT if rank.index == 2 else Topic.END, noise(length * rank.index))

    where = "rank 0 is at the end of the run (exchange 2); rank 2 is at a checkpoint (exchange 2)."
    assert [where in str(error) for error in on_threads(program, 3)] == [True] * 3


def test_a_rank_that_is_an_exchange_ahead_is_named():
    def program(rank):
        rank.exchange._sequence += rank.index
        rank.exchange.send(Topic.CHECKPOINT, None)

    where = "rank 0 is at a checkpoint (exchange 1); rank 1 is at a checkpoint (exchange 2)."
    assert [where in str(error) for error in on_threads(program)] == [True] * 2


def test_new_keys_and_findings_travel_with_any_message_and_only_once():
    finding = Finding("rule", "b", "It is wrong.", "Mend it.")

    def program(rank):
        rank.keys.add(key("ab"[rank.index]))
        if rank.index == 1:
            rank.findings.add(finding, revise=False)
        for topic in (Topic.WRITE, Topic.END):
            rank.exchange.send(topic, None)
        return rank.keys.orders, rank.findings.of_run()

    assert on_threads(program) == [({0: [key("a").id], 1: [key("b").id]}, [finding])] * 2


@pytest.mark.parametrize(("size", "interrupted"), [(1, False), (2, True)], ids=["alone", "after an exception"])
def test_a_rank_that_cannot_count_on_others_starts_no_collective(size, interrupted):
    def program(rank):
        rank.exchange.interrupted = interrupted
        return rank.exchange.send(Topic.CHECKPOINT, rank.index), rank.collectives.calls

    assert on_threads(program, size) == [([rank], 0) for rank in range(size)]
