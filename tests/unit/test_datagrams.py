"""Receiving datagrams in batches."""

import socket

import pytest

from dataplane.kernel.datagrams import DatagramReader


def test_datagrams_come_whole_in_order_and_no_more_than_fit():
    sent = [bytes([size]) * size for size in (1, 16, 0, 7, 3)]
    near, far = socket.socketpair(type=socket.SOCK_DGRAM)
    with near, far:
        reader = DatagramReader(most=3, longest=16)
        for datagram in sent:
            far.send(datagram)
        assert [reader.take(near) for _ in range(3)] == [sent[:3], sent[3:], []]


def test_a_failure_is_raised():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as closed:
        pass
    with pytest.raises(OSError, match="Bad file descriptor"):
        DatagramReader(most=1, longest=1).take(closed)
