"""One thread steps the engine, and every client shares its batches.

A step can take a second, and the event loop must never stand still that long. So the engine has a
thread to itself, and the others neither change it nor wait for it: they leave orders in an
inbox, which it empties between two steps. Results go back with one wake-up per step, since
the two threads take turns at Python's interpreter lock and every turn holds up the model.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from ..engine import Engine
from ..outputs import RequestOutput
from ..protocol import ApiError
from ..scheduling.request import Request
from .job import Job

IDLE_SECONDS = 0.25


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        if engine.closed or engine.has_unfinished_requests():
            raise ValueError("the server needs an open engine with no unfinished requests")
        self.engine = engine
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running = False
        self._owners: dict[str, tuple[Job, int]] = {}  # request id -> its job, its first answer

    # ---- On the event loop ----

    @contextmanager
    def open_job(self, num_answers: int, stream: bool = False) -> Iterator[Job]:
        """However the block ends, nothing of the job stays behind."""
        self._event_loop = asyncio.get_running_loop()
        job = Job(num_answers, stream)
        try:
            yield job
        finally:
            self._inbox.put(lambda: self._abort(job))

    def submit(self, job: Job, requests: list[Request]) -> None:
        job.request_ids = [request.request_id for request in requests]
        self._inbox.put(lambda: self._enqueue(job, requests))

    def start(self) -> threading.Thread:
        """Call `run` on a new thread."""
        thread = threading.Thread(target=self.run, name="stepllm-engine", daemon=True)
        thread.start()
        return thread

    def stop(self) -> None:
        """Make `run` return, once it has carried out the orders before this one."""
        self._inbox.put(lambda: setattr(self, "_running", False))

    # ---- On the engine's thread ----

    def run(self) -> None:
        """Carry out orders, and step whenever there is work and no order waits, until `stop`."""
        self._running = True
        while self._running:
            # With nothing to compute, `get` sleeps. On Windows, Ctrl-C would not wake it.
            with suppress(Empty):
                order = self._inbox.get(timeout=IDLE_SECONDS)
                with self.engine.lock:  # a call of `llm.generate` waits for its turn
                    order()
                    while self._owners and self._running:
                        order = self._step if self._inbox.empty() else self._inbox.get()
                        order()

    def _step(self) -> None:
        try:
            self._deliver(self.engine.step())
        except Exception:  # nobody may be left waiting for an answer that will not come
            logging.getLogger(__name__).exception("A step has failed.")
            jobs = {job for job, _ in self._owners.values()}
            self._wake(jobs, ApiError(500, "the engine has failed: see the server's log"))
            for job in jobs:
                self._abort(job)

    def _enqueue(self, job: Job, requests: list[Request]) -> None:
        for place, request in enumerate(requests):
            self._owners[request.request_id] = job, place * request.params.n
            request.deltas = True
        for request in requests:
            self.engine.enqueue(request)

    def _abort(self, job: Job) -> None:
        for request_id in job.request_ids:
            if self._owners.pop(request_id, None):
                self.engine.abort_request(request_id)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        to_wake = set()
        for output in outputs:
            job, first_answer = self._owners[output.request_id]
            if output.error:  # the reader then leaves its `with` block, which aborts the job
                self._wake({job}, ApiError(500, output.error))
            if output.finished:
                del self._owners[output.request_id]
            for index, new in enumerate(output.outputs, first_answer):
                if new.token_ids:
                    job.post(index, new)
            if job.stream or output.finished:
                to_wake.add(job)
        self._wake(to_wake)

    def _wake(self, jobs: set[Job], error: ApiError | None = None) -> None:
        def wake_all() -> None:
            for job in jobs:
                job.wake(error)

        if jobs:
            with suppress(RuntimeError):  # the server stopped during this step
                self._event_loop.call_soon_threadsafe(wake_all)
