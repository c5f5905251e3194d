"""Serving metrics on the Node's address, which a cloud controller may give it long after the agent starts."""

from collections.abc import Callable

from control.agent.http.listeners import BindAddress, Listeners
from control.agent.http.server import WebServer
from control.agent.loop import Loop
from dataplane.addresses import with_port
from dataplane.problems import Problems
from dataplane.state import Peer

_FOLLOW_SECONDS = 1.0
_SUBJECT = "metrics on the Node's address"


class NodeListener:
    """A second listener, while the Node's first address is not the one that `bound` has."""

    def __init__(
        self, bound: WebServer, listeners: Listeners, own_node: Callable[[], Peer | None], problems: Problems
    ) -> None:
        self._listeners = listeners
        self._bound, self._own_node, self._problems = bound, own_node, problems
        self._server: WebServer | None = None

    def follow(self, loop: Loop) -> None:
        def look() -> None:
            loop.after(_FOLLOW_SECONDS, look)
            self._update()

        loop.post(look)

    def _update(self) -> None:
        own, bound = self._own_node(), self._bound
        if not (own and own.addresses):  # a Node that is registered again gets the same one back
            return
        address = own.addresses[0]
        if self._server and not self._server.listens_on(address):
            self._server.stop_accepting()
            self._listeners.release(BindAddress.of(*self._server.socket.getsockname()[:2]))
            self._server = None
        try:
            if not (self._server or bound.listens_on(address)):
                listener = self._listeners.claim(BindAddress.of(str(address), bound.port))
                self._server = WebServer(listener, bound.respond, bound.slots)
        except OSError as error:
            where = with_port(address, bound.port)
            self._problems.set(_SUBJECT, f"cannot serve metrics on {where}: {error.strerror}")
        else:
            self._problems.clear(_SUBJECT)
