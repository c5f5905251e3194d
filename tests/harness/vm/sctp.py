"""Real SCTP associations. Each end has one address, since no NAT translates those that SCTP lists."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

from control.lab.traffic import Answer
from tests.harness.vm.values import PATIENCE

MESSAGE = bytes(range(256)) * 40  # several packets
_LONGEST = 1 << 16
_REPORT_ICMP = {4: (socket.IPPROTO_IP, 11), 6: (socket.IPPROTO_IPV6, 25)}  # IP_RECVERR, IPV6_RECVERR


def _bound(host, family, port):
    end = host.socket(family, socket.SOCK_STREAM, socket.IPPROTO_SCTP)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    end.bind((host.address(family), port))
    return end


@contextmanager
def serving(host, port):
    def answer(session, peer):
        with session, suppress(OSError):
            while message := session.recv(_LONGEST):
                session.send(Answer(host.name, *peer[:2], message).encode())

    def accept(listener):
        with suppress(OSError):  # the listener was shut down
            while True:
                threading.Thread(target=answer, args=listener.accept(), daemon=True).start()

    with ExitStack() as stack:
        for family in host.addresses:
            listener = stack.enter_context(_bound(host, family, port))
            listener.listen()
            threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield


@contextmanager
def association(host, family, address, port, source_port=0, timeout=PATIENCE):
    """Gives a function that makes one exchange. Raises ConnectionRefusedError or TimeoutError."""
    with _bound(host, family, source_port) as end:
        end.setsockopt(*_REPORT_ICMP[family], 1)
        end.settimeout(timeout)
        end.connect((address, port))

        def exchange(timeout=timeout):
            end.settimeout(timeout)
            end.send(MESSAGE)
            answer = Answer.decode(end.recv(_LONGEST))
            assert answer.payload == MESSAGE
            return answer

        yield exchange


def ask(*ends, **options):
    with association(*ends, **options) as exchange:
        return exchange()
