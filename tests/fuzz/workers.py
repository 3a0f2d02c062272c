"""A process that runs jobs, and is replaced when one hangs it, crashes it or spoils it."""

import multiprocessing
import time
from collections.abc import Callable, Iterator

_START_SECONDS = 300


class Hung(Exception):
    """A job ran out of time."""


class Crashed(Exception):
    """The process ended in the middle of a job."""


def _serve(connection, work) -> None:
    try:
        connection.send(None)
        while True:
            for message in work(connection.recv()):
                connection.send(message)
            connection.send(None)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return


class Worker:
    """`work` takes a job and yields messages, none of them None. It must pickle."""

    def __init__(self, work: Callable[..., Iterator]):
        self._work, self._process, self._connection = work, None, None

    def run(self, job, seconds: float) -> Iterator:
        try:
            if self._process is None:
                self._start()
            self._connection.send(job)
            deadline = time.monotonic() + seconds
            while self._connection.poll(max(0, deadline - time.monotonic())):
                if (message := self._connection.recv()) is None:
                    return
                yield message
        except (EOFError, ConnectionError):
            raise Crashed(f"the process ended with status {self.stop()}") from None
        self.stop(patience=0)
        raise Hung

    def stop(self, patience: float = 10) -> int | None:
        """The process's exit status. The next job starts another."""
        if (process := self._process) is None:
            return None
        self._process = None
        self._connection.close()
        process.join(patience)
        process.kill()
        process.join()
        return process.exitcode

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._work), daemon=True)
        self._process.start()
        theirs.close()
        if not self._connection.poll(_START_SECONDS):  # its imports take none of a job's time
            self.stop(patience=0)
            raise Hung
        self._connection.recv()
