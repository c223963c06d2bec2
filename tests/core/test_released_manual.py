"""The programs in the manual of 0.1.0 run unchanged. The pages come from git's history."""

import pathlib
import re
import shutil
import subprocess
import sys
import types

import pytest

RELEASE = "3a2b7c35c264c827ee5643d086599d39f6b627d1"
# Its contributing.md is left out, because it shows private classes.
DOCS = "augment cache configs files guide images porting sharding-and-resume streams tfds"


def released(path):
    if not shutil.which("git"):
        pytest.skip("It needs git.")
    git = ["git", "-C", pathlib.Path(__file__).parent]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip("This copy lacks the release's commit.")
    return subprocess.check_output([*git, "show", f"{RELEASE}:{path}"], encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in DOCS.split())])
def test_a_released_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", released(page))
    assert blocks
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in blocks:
        exec(compile(block, page, "exec"), vars(module))
