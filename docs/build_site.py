"""Builds the manual into `build/site`, and fails on a broken link, anchor or reference.

The pages are written for GitHub. So they are first copied to `build/pages`, with the README as the
home page, and a page for each file of the repository that they link to.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys

DOCS = pathlib.Path(__file__).resolve().parent
ROOT = DOCS.parent
PAGES = ROOT / "build" / "pages"
_LINK = re.compile(r"(?s:```.*?```)|`[^`\n]*`|\]\((?!\w+:|#)([^)#\s]+)")
_ROOT_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
_PICTURES = (".png", ".jpg", ".svg")


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    for page in [*_ROOT_PAGES, *DOCS.rglob("*.md")]:
        _copy_page(page)
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    sys.exit(subprocess.run(command, cwd=ROOT).returncode)


def _copy_page(page):
    def relink(match):
        if not match[1]:
            return match[0]
        target = (page.parent / match[1]).resolve()
        if not target.exists():
            sys.exit(f"{page} links to {match[1]}, which does not exist.")
        if not _is_page(target):
            _write(target, target.read_bytes() if target.suffix in _PICTURES else _listing(target))
        return "](" + pathlib.Path(os.path.relpath(_place(target), _place(page).parent)).as_posix()

    _write(page, _LINK.sub(relink, page.read_text(encoding="utf-8")).encode())


def _is_page(path):
    return path in _ROOT_PAGES or (path.is_relative_to(DOCS) and path.suffix == ".md")


def _place(path):
    if _is_page(path):
        return PAGES / (_ROOT_PAGES.get(path) or path.relative_to(DOCS))
    suffix = "" if path.suffix in _PICTURES else ".md"
    return PAGES / "repository" / f"{path.relative_to(ROOT)}{suffix}"


def _write(path, content):
    _place(path).parent.mkdir(parents=True, exist_ok=True)
    _place(path).write_bytes(content)


def _listing(path):
    paths = sorted(path.glob("*.py")) + sorted(path.glob("*.yaml")) if path.is_dir() else [path]
    parts = [f"# {path.relative_to(ROOT).as_posix()}"]
    for each in paths:
        parts += [f"## {each.name}"] if path.is_dir() else []
        parts.append(f"````{each.suffix[1:]}\n{each.read_text(encoding='utf-8')}\n````")
    return "\n\n".join(parts).encode()


if __name__ == "__main__":
    main()
