"""The files of the released commit, for tests of what it stored and what its manual showed."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

RELEASE = "2085d23"
LAST_OF_FORMAT_1 = "24ffd67"


def _git(*arguments):
    """What git prints, or `None` if there is no git or the command fails."""
    if not shutil.which("git"):
        return None
    ran = subprocess.run(["git", *arguments], cwd=Path(__file__).parents[2], capture_output=True)
    return None if ran.returncode else ran.stdout


def released(folder, *paths, commit=RELEASE):
    """Unpack these paths of it under `folder`, and return the root of that copy."""
    if (archive := _git("archive", "--format=zip", commit, *paths)) is None:
        pytest.skip(f"needs git, and a clone that has the commit {commit}")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder / "released")
    return folder / "released"


def released_pages(text):
    """The pages that contain `text`. Without the commit it is the README, whose test then skips."""
    found = _git("grep", "-lF", text, RELEASE, "--", "README.md", "docs") or b"README.md"
    return found.decode().replace(f"{RELEASE}:", "").split()


def released_source(folder, commit=RELEASE):
    """Unpack it under `folder`, and return the path from which `retinue` can be imported."""
    return released(folder, "src", commit=commit) / "src"
