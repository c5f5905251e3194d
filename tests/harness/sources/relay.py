"""A TCP relay on loopback that can fail as networks do."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Relays connections from `url` to a port on loopback."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._muted = set()
        self._lock = threading.Lock()
        self._is_open = True
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def mute(self):
        """Keep the open connections open, but never let them carry another byte."""
        with self._lock:
            self._muted.update(self._sockets)

    def block(self):
        """Break every connection, and new ones until `unblock`."""
        with self._lock:
            self._is_open = False
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def unblock(self):
        self._is_open = True

    def close(self):
        self.block()
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in [self._listener, *self._sockets]:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:
                    self._connect(client)

    def _connect(self, client):
        server = socket.socket()
        if not self._is_open or server.connect_ex(("127.0.0.1", self._port)):
            client.close()
            server.close()
            return
        self._sockets += [client, server]
        for ends in ((client, server), (server, client)):
            threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._muted:
                    sink.sendall(data)
        if source not in self._muted:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
