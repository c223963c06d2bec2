"""A handle on a loader's process, which runs only while it has a question to answer."""

import contextlib
import json
import multiprocessing
import os
import pathlib
import signal
import subprocess
import tempfile
from typing import Any

import psutil

_ROOT = pathlib.Path(__file__).parents[2]
_PATIENCE = 300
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


class Failed(Exception):
    """The process is gone. The message is the last thing that it said."""


class Process:
    def __init__(self, python: str) -> None:
        self._line, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  `close` closes it.
        with theirs:
            # In a group of its own, one signal reaches its workers too. And if we are killed
            # while the group is stopped, the kernel hangs it up.
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.compare.worker", str(theirs.fileno())],
                cwd=_ROOT,
                env=os.environ | _ENVIRONMENT,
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

    def answer(self) -> dict[str, Any]:
        try:
            if not self._line.poll(_PATIENCE):
                self._signal(signal.SIGKILL)
                raise Failed(f"it gave no answer in {_PATIENCE} s")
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

    def _wait(self) -> int:
        try:
            return self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._signal(signal.SIGKILL)
            return self._process.wait()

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
