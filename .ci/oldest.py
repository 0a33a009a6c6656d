"""The lower bounds in pyproject.toml: `pins` prints them, and `check` that they are installed."""

import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path


def lower_bounds():
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    for group in [project["dependencies"], *extras]:
        for requirement in group:
            if found := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement):
                yield found.groups()
            elif not requirement.startswith("retinue["):
                sys.exit(f"pyproject.toml gives no lower bound for {requirement}. Add one with >=.")


if sys.argv[1] == "pins":
    for name, bound in lower_bounds():
        print(f"{name}=={bound}")
else:
    from packaging.version import Version

    for name, bound in lower_bounds():
        if Version(version(name)) != Version(bound):
            sys.exit(f"{name} is at {version(name)}, but its lower bound is {bound}.")
        print(name, version(name))
