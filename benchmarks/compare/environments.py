"""An interpreter for each family of loaders."""

import hashlib
import importlib.metadata
import importlib.util
import pathlib
import shutil
import subprocess
import sys

_PILLOW = "pillow==13.0.0"
_PACKAGES = {
    # What it is imported as, then what installs it.
    "tf.data": ("tensorflow", "tensorflow-cpu==2.22.0"),
    "grain": ("grain", "grain==0.2.19", _PILLOW),
    "torch": ("torchvision", "torch==2.14.1", "torchvision==0.29.1", _PILLOW),
    "dali": ("nvidia.dali", "nvidia-dali-cuda120==2.4.0"),
    "tfds": (
        "tensorflow_datasets",
        *("tensorflow-datasets==4.9.10", "array-record==0.10.0", "importlib-resources>=6"),
        *("opencv-python-headless==5.0.0.93", _PILLOW),
    ),
}


class Unavailable(Exception):
    """A family cannot be run. The message says why."""


def interpreter(family: str, cache: pathlib.Path, install: bool) -> str:
    """The family's cached environment, made now if need be and if `install`; else this one."""
    if family not in _PACKAGES:
        return sys.executable
    module, *packages = _PACKAGES[family]
    packages += _like_ours()
    digest = hashlib.sha256(repr((sys.version_info[:2], packages)).encode()).hexdigest()
    folder = cache / f"{family}-{digest[:8]}"
    python, finished = str(folder / "bin" / "python"), folder / "installed.txt"
    if finished.exists():
        return python
    if not install:
        if missing(family):
            raise Unavailable(f"`{module}` is not installed, and --no-install was given")
        return sys.executable

    print(f"Installing {' '.join(packages)} in {folder}", file=sys.stderr)
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--python", sys.executable, str(folder)]
        add = [uv, "pip", "install", "--python", python]
    else:
        create = [sys.executable, "-m", "venv", str(folder)]
        add = [python, "-m", "pip", "install"]
    shutil.rmtree(folder, ignore_errors=True)
    for command in (create, add + packages):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            shutil.rmtree(folder, ignore_errors=True)
            raise Unavailable(f"it did not install: {' '.join(done.stderr.split())[-400:]}")
    finished.write_text("\n".join(packages) + "\n")
    return python


def missing(family: str) -> str | None:
    """The module that this interpreter lacks to run the family, if any."""
    module = _PACKAGES[family][0] if family in _PACKAGES else "jax"
    try:
        return None if importlib.util.find_spec(module) else module
    except ModuleNotFoundError:  # Its parent package.
        return module


def _like_ours() -> list[str]:
    """Every side must train with the same JAX and Flax, on the same device."""
    pins = []
    for name in ("jax", "jaxlib", "flax", "numpy", "psutil"):
        if version := _version(name):
            pins.append(f"{name}=={version}")
    return pins + [
        f"jax[{cuda}]" for cuda in ("cuda12", "cuda13") if _version(f"jax-{cuda}-plugin")
    ]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
