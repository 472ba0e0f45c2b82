"""A TCP relay on loopback that can be cut."""

import contextlib
import socket
import threading


class Relay(contextlib.ExitStack):
    """While `open` is clear it passes nothing on, as a failed link does."""

    def __init__(self, target):
        super().__init__()
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self.open = threading.Event()
        self.open.set()
        self.callback(self.open.set)
        self._server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.callback(self._server.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            try:
                near = self._server.accept()[0]
            except OSError:
                return
            threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (chunk := source.recv(65536)) and self.open.wait():
                sink.sendall(chunk)
        self.open.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
