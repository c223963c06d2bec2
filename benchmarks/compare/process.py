"""A handle on a loader's process, which runs only while it has a question to answer."""

import contextlib
import json
import multiprocessing
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import psutil

_ROOT = pathlib.Path(__file__).parents[2]
_ENVIRONMENT = {
    # Several processes share one card.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    # The first batch must pay for its compilation.
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    # uv installs no bytecode, and compiling it in every process would count in time and memory.
    "PYTHONDONTWRITEBYTECODE": "",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
# With `-m`, the checkout would come first on the path, and hide the jaxdata that is installed.
_WITH_OWN_JAXDATA = """
import os, runpy, sys, jaxdata
if os.path.dirname(jaxdata.__path__[0]) == os.getcwd():
    raise ImportError("the baseline's jaxdata is this checkout. Install the other version there.")
sys.path.insert(0, os.getcwd())
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


class Failed(Exception):
    """The process is gone. The message is the last thing that it said."""


class Process:
    def __init__(
        self,
        python: str,
        module: str = "benchmarks.compare.worker",
        environment: Mapping[str, str] | None = None,
        own_jaxdata: bool = False,
    ) -> None:
        how = ["-P", "-c", _WITH_OWN_JAXDATA] if own_jaxdata else ["-m"]
        self._line, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        with theirs:
            # In a group of its own, one signal reaches its workers too. And if we are killed
            # while the group is stopped, the kernel hangs it up.
            self._process = subprocess.Popen(
                [python, *how, module, str(theirs.fileno())],
                cwd=_ROOT,
                env=os.environ | _ENVIRONMENT | dict(environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def ask(self, question: str, **arguments: Any) -> dict[str, Any]:
        self.send(question, **arguments)
        return self.answer()

    def send(self, question: str, **arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `answer` says why.
            self._line.send_bytes(json.dumps([question, arguments]).encode())
        self._signal(signal.SIGCONT)

    def answer(self, patience: float = 300) -> dict[str, Any]:
        try:
            if not self._line.poll(patience):
                self._signal(signal.SIGKILL)
                raise Failed(f"it gave no answer in {patience:.0f} s")
            reply = self._line.recv_bytes()
        except (EOFError, OSError):
            raise Failed(self._last_words()) from None
        self._signal(signal.SIGSTOP)
        return json.loads(reply)

    def workers_mb(self) -> float:
        """The pages that each of its descendants alone holds."""
        total = 0
        for child in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += child.memory_full_info().uss
        return total / 1e6

    def close(self) -> None:
        if self._line.closed:
            return
        self.send("exit")
        self._wait()
        self._signal(signal.SIGTERM)  # Any worker that it left.
        self._line.close()
        self._output.close()

    def _wait(self) -> int | None:
        """None if even a kill does not end it, as when a driver hangs."""
        for _ in range(2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(5)
            self._signal(signal.SIGKILL)
        return None

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _last_words(self) -> str:
        status = self._wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        errors = [i for i, line in enumerate(lines) if "Error" in line.partition(":")[0]]
        last = " ".join(" ".join(lines[errors[-1] if errors else -1 :]).split())
        return f"it ended with status {status}: {last[:400]}"


def serve(worker: Any, idle: Callable[[], bool] = bool, close: Callable[[], Any] = bool) -> None:
    """The other end of `Process`: calls a method of `worker` for each question, and until the next
    one calls `idle` for as long as it returns True."""
    line = Connection(int(sys.argv[1]))
    while True:
        while not line.poll() and idle():
            pass
        question, arguments = json.loads(line.recv_bytes())
        if question == "exit":
            break
        line.send_bytes(json.dumps(getattr(worker, question)(**arguments)).encode())
    close()
    os._exit(0)  # Tearing down a large library takes seconds.
