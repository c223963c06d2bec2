"""The manual's examples run as they stand, its links lead somewhere, and its reference is whole."""

import collections
import pathlib
import re
import shlex
import sys
import types

import jax
import manual_files
import pytest
from click.testing import CliRunner

import jaxdata as jd
from benchmarks.stores import server
from jaxdata._cli.main import main

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BUCKETS = ROOT / "docs" / "buckets.md"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def run(page, monkeypatch):
    """Runs the blocks in order, and tries each Dataset that they leave behind.

    Compiling is slow, so only those of the first block give an element. The others are traced.
    """
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for number, block in enumerate(blocks(page)):
        before = dict(vars(module))
        exec(compile(block, page.name, "exec"), vars(module))
        for name, value in vars(module).items():
            if isinstance(value, jd.Dataset) and value is not before.get(name):
                assert jax.tree.leaves(value.element_spec if number else next(value.iterator()))


def save_named_blocks(page):
    """A block whose first line is a comment with a file's name is that file."""
    for block in blocks(page, r"(?:yaml|py)"):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            pathlib.Path(named[1]).write_text(block)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p != BUCKETS], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual_files.write_for("".join(blocks(page)))
    save_named_blocks(page)
    run(page, monkeypatch)


@pytest.mark.slow
def test_the_examples_for_buckets_run(s3_server, monkeypatch):
    options = server.storage_options(s3_server.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", options["secret"])
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)
    s3_server.put({f"bucket/photos/{name}": tar for name, tar in manual_files.tars().items()})
    run(BUCKETS, monkeypatch)


@pytest.mark.slow
def test_the_commands_and_files_for_configs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "configs.md"
    save_named_blocks(page)
    for line in "".join(blocks(page, "sh")).splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
    assert jd.from_config("small.yaml")["train"].element_spec["image"].shape == (64, 24, 24, 1)
    assert jd.from_config("shifted.yaml")["test"][0]["label"].min() == 1


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name_once():
    names = [f"jaxdata.{name}" for name in jd.__all__]
    for owner in ("audio", "augment", "io", "testing"):
        names += [f"jaxdata.{owner}.{name}" for name in getattr(jd, owner).__all__]
    ds = jd.Dataset.range(1)
    for kind, owner in {"Dataset": ds, "Iterator": iter(ds), "Source": jd.Source}.items():
        names += [f"jaxdata.{kind}.{name}" for name in dir(owner) if not name.startswith("_")]
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "reference").glob("*.md"))
    shown = [name for name in re.findall(r"(?m)^#* ?::: (\S+)$", text) if "__" not in name]
    assert collections.Counter(shown) == collections.Counter(names)


def test_the_reference_has_every_command():
    text = (ROOT / "docs" / "reference" / "configs.md").read_text("utf-8")
    assert [name for name in main.commands if f"| `{name}` |" not in text] == []
