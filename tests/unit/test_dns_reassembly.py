"""Putting DNS replies together from pieces that come in any order, and more than once."""

import random
import socket
from itertools import pairwise

import pytest

from dataplane.policy.names.reassembly import Piece, Reassembler


def pieces_of(data, chance):
    cuts = sorted({0, len(data), *chance.sample(range(len(data)), 12)})
    pieces = [(start, data[start : end + chance.randrange(3)]) for start, end in pairwise(cuts)]
    return chance.sample(pieces, len(pieces))


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_gives_each_message_once(seed):
    chance, reassembler, first = random.Random(seed), Reassembler(), 2**32 - 100
    messages = [chance.randbytes(chance.randrange(1, 300)) for _ in range(4)]
    stream = b"".join(len(each).to_bytes(2, "big") + each for each in messages)
    pieces = [
        Piece(0, (first + start) % 2**32, data, 999, socket.IPPROTO_TCP)
        for start, data in pieces_of(stream, chance)
    ]
    assert [each for piece in pieces for each in reassembler.add("pod", piece)] == []  # without its SYN
    syn = Piece(0, first - 1, b"", 999, socket.IPPROTO_TCP, is_syn=True)
    assert [each for piece in (syn, *pieces, *pieces) for each in reassembler.add("pod", piece)] == messages


@pytest.mark.parametrize("seed", range(5))
def test_a_datagram_comes_once_it_is_whole(seed):
    chance, reassembler = random.Random(seed), Reassembler()
    message = chance.randbytes(3000)
    datagram = bytes(4) + (3008).to_bytes(2, "big") + bytes(2) + message
    pieces = (Piece(7, start, data, 999, socket.IPPROTO_UDP) for start, data in pieces_of(datagram, chance))
    assert [each for piece in pieces for each in reassembler.add("pod", piece)] == [message]
