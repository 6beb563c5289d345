"""Every collective that LogFix starts. Each spans all ranks."""

import pickle
import struct
import uuid
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_logfix._types.errors_and_warnings import LogFixError
from lightning_logfix._types.findings import Finding
from lightning_logfix._types.keys_across_ranks import KeyTable
from lightning_logfix._types.rank_message_topics import Body, RankMessage, Topic

_HEADER = struct.Struct("<Q")
_MIN_CAPACITY, _MAX_CAPACITY = 2**14, 2**20
_CHECKPOINT_BYTES = 2**26  # of device memory at a time


class Collectives(Protocol):
    """The communication between ranks that the Trainer's strategy provides."""

    rank: int
    size: int
    device: torch.device

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the tensors of all ranks, stacked."""

    def gather_for_checkpoint(self, tensor: Tensor) -> Tensor | None:
        """Return the tensors of all ranks, stacked, on the ranks that write checkpoints. Elsewhere, None."""

    def pass_aside(self, label: str, payload: bytes) -> list[bytes] | None:
        """Send a labelled payload to the ranks that write checkpoints, without a collective.

        Those ranks get the payloads of all ranks, or None if one is late.
        """

    def is_connected(self) -> bool:
        """Tell whether the process group still exists: the user may have destroyed it."""


class SharedFindings(Protocol):
    """The audit's findings. They travel with any message, so that rank 0 can report those of all ranks."""

    def take_unshared(self) -> list[Finding]: ...
    def merge(self, by_rank: list[list[Finding]]) -> None: ...


class Exchange:
    """Sends a message from each rank to all, and checks that all are at the same point of the run."""

    def __init__(self, collectives: Collectives, keys: KeyTable, findings: SharedFindings) -> None:
        self.rank, self.size = collectives.rank, collectives.size
        self.gather = collectives.gather
        self.interrupted = False  # after an exception the other ranks may be anywhere
        self._collectives = collectives
        self._keys = keys
        self._findings = findings
        self._sequence = 0
        self._run_id = uuid.uuid4().hex
        # One capacity serves all topics, so that ranks at different points still read each other's messages.
        self._recent_lengths = deque([0], maxlen=8)

    def send(self, topic: Topic, body: Body) -> list[Body]:
        """Send `body` to all ranks, and return every rank's in rank order.

        If the others are out of reach, return only this rank's.
        """
        if self.size == 1 or self.interrupted or not self._collectives.is_connected():
            return [body]
        self._sequence += 1
        own = RankMessage(
            topic, self._sequence, body, self._keys.take_unshared(), self._findings.take_unshared(), self._run_id
        )
        payloads = self._gather_payloads(_packed(own))
        messages: list[RankMessage[Body]] = list(map(_unpacked, payloads))
        _check_in_step(messages)
        self._run_id = messages[0].run_id
        self._keys.agree([message.keys for message in messages])
        self._findings.merge([message.findings for message in messages])
        return [message.body for message in messages]

    def collect(self, body: Body) -> list[Body] | None:
        """Gather every rank's body on the ranks that write checkpoints.

        Elsewhere, None. It is meant for state, which may be large.
        """
        if self.size == 1:
            return [body]
        payload = _packed(body)
        lengths = self.send(Topic.CHECKPOINT, len(payload))
        if len(lengths) < self.size:
            return None
        chunk, gather = _CHECKPOINT_BYTES // self.size, self._collectives.gather_for_checkpoint
        chunks = [
            self._gather_bytes(payload[start : start + chunk], min(chunk, max(lengths) - start), gather)
            for start in range(0, max(lengths), chunk)
        ]
        if not chunks[0]:
            return None
        return [_unpacked(b"".join(parts)[:length]) for length, *parts in zip(lengths, *chunks, strict=True)]

    def collect_aside(self, place: str, body: Body) -> list[Body] | None:
        """Gather as `collect` does, but without a collective.

        It is for places where the other ranks are likely to be, but not known to be. None if they do not come.
        """
        if self._sequence == 0 or self.interrupted or not self._collectives.is_connected():
            return None
        payloads = self._collectives.pass_aside(f"{self._run_id}/{self._sequence}/{place}", _packed(body))
        return None if payloads is None else list(map(_unpacked, payloads))

    def _gather_payloads(self, payload: bytes) -> list[bytes]:
        """Gather every rank's payload. It takes one collective if each is about as long as the last ones, else two."""
        payload = _HEADER.pack(len(payload)) + payload
        capacity = min(max(_MIN_CAPACITY, max(self._recent_lengths) * 3 // 2), _MAX_CAPACITY)
        gathered = self.gather(self._padded(payload[:capacity], capacity))
        lengths = [_HEADER.size + _HEADER.unpack(header)[0] for header in _rows(gathered[:, : _HEADER.size])]
        received = _rows(gathered[:, : max(lengths)])  # most of the capacity is padding
        if max(lengths) > capacity:
            rest = self._gather_bytes(payload[capacity:], max(lengths) - capacity, self.gather)
            received = [first + second for first, second in zip(received, rest, strict=True)]
        self._recent_lengths.append(max(lengths))
        return [part[_HEADER.size : length] for part, length in zip(received, lengths, strict=True)]

    def _gather_bytes(self, data: bytes, length: int, gather: Callable[[Tensor], Tensor | None]) -> list[bytes]:
        gathered = gather(self._padded(data, length))
        return [] if gathered is None else _rows(gathered)

    def _padded(self, data: bytes, length: int) -> Tensor:
        return torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8).to(self._collectives.device)


def _rows(gathered: Tensor) -> list[bytes]:
    received, length = bytearray(gathered.numel()), gathered.shape[1]
    torch.frombuffer(received, dtype=torch.uint8).view(gathered.shape).copy_(gathered)
    return [bytes(received[start : start + length]) for start in range(0, len(received), length)]


def _packed(body: object) -> bytes:
    return zlib.compress(pickle.dumps(body), 1)


def _unpacked(payload: bytes) -> Any:
    return pickle.loads(zlib.decompress(payload))


def _check_in_step(messages: list[RankMessage[Body]]) -> None:
    first_ranks = {(m.topic, m.sequence): rank for rank, m in reversed(list(enumerate(messages)))}
    if len(first_ranks) > 1:
        places = sorted((rank, topic.value, sequence) for (topic, sequence), rank in first_ranks.items())
        where = "; ".join(f"rank {rank} is at {topic} (exchange {sequence})" for rank, topic, sequence in places)
        raise LogFixError(
            f"The ranks are at different points of the run: {where}. Run the same loops and save the same"
            " checkpoints on all ranks, or use LogFix(mode='audit')."
        )
