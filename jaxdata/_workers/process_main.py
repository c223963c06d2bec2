"""A local worker. It answers on its standard output, and ends when its standard input closes."""

import contextlib
import ctypes
import gc
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

_PR_SET_PDEATHSIG = 1
_IDLE_SECONDS = 300


def main() -> None:
    if sys.platform == "linux":  # This also ends a function that never lets the GIL go.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a function prints must not mix with the answers.
    sys.stdout = sys.stderr
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                messages.put(pickle.load(incoming))
        finally:
            os._exit(0)

    def send(message: Any) -> None:
        pickle.dump(message, outgoing, pickle.HIGHEST_PROTOCOL)
        outgoing.flush()

    def payload() -> bytes:
        send(None)
        return messages.get()

    threading.Thread(target=listen, daemon=True).start()
    gc.disable()  # Imports make little garbage, and looking for it takes a tenth of their time.
    from jaxdata._cache import inputs
    from jaxdata._workers import worker

    gc.freeze()
    gc.enable()
    events: dict[Any, None] = {}
    log: Any = inputs.Watch()  # A cache's build must learn which files are read here.
    log.note = lambda *event: events.setdefault(event)
    current, watching = None, None
    while True:
        try:
            key, surroundings, task = messages.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            os._exit(0)
        if surroundings != current:
            environment, sys.path[:], builds = pickle.loads(current := surroundings)
            os.environ.clear()
            os.environ.update(environment)
            if builds and not watching:
                inputs.install_hook()
                (watching := contextlib.ExitStack()).enter_context(log.active())
        answer, news = worker.sent(*worker.run(key, payload, task)), list(events)
        for event in news:
            del events[event]
        send((answer, news))


if __name__ == "__main__":
    main()
