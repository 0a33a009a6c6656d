"""The files of the released commit, for tests of what it stored and what its manual showed."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

RELEASE = "2085d23"


def released(folder, *paths):
    """Unpack these paths of it under `folder`, and return the root of that copy."""
    command = ["git", "-C", str(Path(__file__).parents[2]), "archive", "--format=zip", RELEASE]
    if (
        not shutil.which("git")
        or (ran := subprocess.run([*command, *paths], capture_output=True)).returncode
    ):
        pytest.skip(f"needs git, and a clone that has the commit {RELEASE}")
    zipfile.ZipFile(io.BytesIO(ran.stdout)).extractall(folder / "released")
    return folder / "released"


def released_source(folder):
    """Unpack it under `folder`, and return the path from which `retinue` can be imported."""
    return released(folder, "src") / "src"
