"""Starting and stopping: the socket, and the web server's thread."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn

from ..common.checks import check_int
from ..llm import LLM
from .app import build_app
from .engine_loop import EngineLoop


def serve(llm: LLM, *, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve until Ctrl-C. Port 0 picks a free port."""
    web = WebServer(llm, host, port)
    with web.running(), suppress(KeyboardInterrupt):
        print(f"Serving at {web.url} (Ctrl-C to stop)", flush=True)
        # The engine stays on the thread that loaded it. OpenMP keeps a team of workers for each
        # thread that computes, and a second team would have to share the cores with the first.
        web.engine_loop.run()


@contextmanager
def background_server(llm: LLM, *, host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    """Serve during a `with` block, and yield the URL.

    Inside the block the engine belongs to the server. Leaving it drops any open requests.
    """
    web = WebServer(llm, host, port)
    engine = web.engine_loop.start()
    try:
        with web.running():
            yield web.url
    finally:
        engine.join()


class WebServer(uvicorn.Server):
    """Uvicorn, on a thread of its own. When it ends, it stops the engine loop."""

    def __init__(self, llm: LLM, host: str, port: int) -> None:
        self.engine_loop = EngineLoop(llm.engine)
        app = build_app(llm, self.engine_loop)
        # With no log_config, the logging of the program around us is left as it is.
        settings: dict[str, Any] = {"log_config": None, "access_log": False}
        # Clients drop an idle connection after about 5 s. Outlast them, or the two could cross.
        super().__init__(uvicorn.Config(app, lifespan="off", timeout_keep_alive=75, **settings))
        self.socket = listen(host, port)
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self.socket.getsockname()[1]}"

    @contextmanager
    def running(self) -> Iterator["WebServer"]:
        thread = threading.Thread(target=self._run, name="stepllm-http", daemon=True)
        thread.start()
        try:
            while not self.started:
                thread.join(0.01)
                if not thread.is_alive():
                    raise OSError("the web server could not start: see the error above")
            yield self
        finally:
            self.should_exit = True
            thread.join()

    def _run(self) -> None:
        try:
            self.run([self.socket])
        finally:
            self.socket.close()
            self.engine_loop.stop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # or Uvicorn would wait for it
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    check_int("port", port, 0, 65535)
    if not host:  # to a socket, an empty host means every network that the machine is on
        raise ValueError("host is empty: give an address, such as 127.0.0.1")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise OSError(f"cannot listen on {host} port {port}: {reason}") from None
    # Connections inherit this. Without it, TCP holds a small write back to batch it with the next.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
