"""Files that git ignores, and files that usually hold secrets."""

import os
import random
import shutil
import subprocess

import pytest

from retinue.testing import call
from tests.support.needs import missing
from tests.teams.kit import ask, results, use, user_of


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


async def listed(folder, **arguments):
    content = (await use(folder, "list_files", **arguments)).content
    return [] if content.startswith("[No files.") else sorted(content.split("\n"))


def git(folder, *arguments):
    if not shutil.which("git"):
        missing("needs git")
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=env, text=True)


NAMES = ["a", "b", "c.log", "d.txt", "e f", "#g", "h1"]
PIECES = ["a", "a", "b", "b", "*", "**", "*.log", "d.*", "?", "[ab]", "[!a]", "e f", "\\#g", "#g"]
PIECES += ["h[[:digit:]]", ""]


def random_rules(draw):
    def line():
        body = "/".join(draw.choices(PIECES, k=draw.choice([1, 1, 1, 2, 2, 3])))
        return draw.choice(["", "", "/", "!", "!", "!/"]) + body + draw.choice(["", "", "/", " "])

    return draw.choice(["\n", "\r\n"]).join(line() for _ in range(draw.randint(1, 5)))


@pytest.mark.parametrize("seed", range(30))
async def test_a_listing_is_what_git_lists(tmp_path, seed):
    draw = random.Random(seed)
    git(tmp_path, "init", "-q", "--initial-branch=main")
    make(tmp_path, {".git/info/exclude": random_rules(draw) if seed % 3 == 0 else ""})

    def fill(folder, depth):
        make(folder, {".gitignore": random_rules(draw) if draw.random() < 0.6 else ""})
        for name in NAMES:
            if depth and draw.random() < (0.8 if len(name) == 1 else 0.1):
                fill(folder / name, depth - 1)
            else:
                make(folder, {name: ""})

    fill(tmp_path, 3)
    theirs = git(tmp_path, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert await listed(tmp_path) == sorted(theirs)
    if below := sorted(name[2:] for name in theirs if name.startswith("a/")):
        assert await listed(tmp_path / "a") == below


async def test_what_is_ignored_is_searched_only_when_it_is_named(tmp_path):
    names = ["kept", "run.log", "out/page", "out/deep/run.log", "src/made", "src/run.log"]
    make(tmp_path, dict.fromkeys(names, "words"))
    make(tmp_path, {".gitignore": "\ufeffout/\n[z-a]\n[k\n*.log", "src/.gitignore": "made\n!*.log"})

    async def found(path):
        content = (await use(tmp_path, "search_files", text="words", path=path)).content
        return sorted(line.partition(":")[0] for line in content.split("\n"))

    assert await found(".") == ["kept", "src/run.log"]
    assert await found("src") == ["src/run.log"]
    assert await found("out") == ["out/deep/run.log", "out/page"]
    assert await found("run.log") == ["run.log"]


async def test_rules_do_not_reach_into_another_repository(tmp_path):
    make(tmp_path, {".gitignore": "*.log", "inner/.git/HEAD": "", "inner/run.log": ""})
    assert await listed(tmp_path) == [".gitignore", "inner/run.log"]


SECRET = """
    .env .envrc .ENV .env.production app/.env.local prod.env .env~ tls/server.pem tls/server.key
    id_ed25519 .netrc .npmrc .aws/credentials .ssh/deploy secrets.yaml terraform.tfstate
    #.env# tls/server.pem.txt prod.env.local .env.d/db prod.tfvars.json
"""
OTHER_NAMES = ["alias", "twin", "app/../.env", "door/deploy", "settings", "app/.env"]


@pytest.fixture
def folder(tmp_path):
    make(tmp_path, dict.fromkeys([*SECRET.split(), "settings"], "hidden words"))
    (tmp_path / "alias").symlink_to(".env")
    (tmp_path / "door").symlink_to(".ssh")
    (tmp_path / "twin").hardlink_to(tmp_path / ".envrc")
    (tmp_path / ".env.staging").symlink_to("settings")
    (tmp_path / "app/.env").symlink_to("../settings")
    return tmp_path


@pytest.mark.parametrize("name", [".env copy", ".env copy 2", ".env - Copy", ".env (1)"])
async def test_a_copy_of_a_file_of_secrets_is_one_too(tmp_path, name):
    make(tmp_path, {name: "hidden words"})
    (result,) = results((await ask(user_of(tmp_path, call("read_file", path=name)))).turn)
    assert "denied" in result.content


async def test_a_file_that_usually_holds_secrets_is_read_only_with_approval(folder):
    names = SECRET.split() + OTHER_NAMES
    calls = [call("read_file", path=name) for name in names]
    refused = results((await ask(user_of(folder, *calls))).turn)
    assert [
        name for name, each in zip(names, refused, strict=True) if "denied" in each.content
    ] == names
    allowed = results((await ask(user_of(folder, *calls), approve=lambda request: True)).turn)
    assert {each.content for each in allowed} == {"1\thidden words"}


async def test_files_that_only_look_alike_need_no_approval(folder):
    names = [".env.example", "id_ed25519.pub", "environment.py", "secrets.py", "keys.txt"]
    make(folder, dict.fromkeys(names, "open words"))
    turn = (await ask(user_of(folder, *(call("read_file", path=name) for name in names)))).turn
    assert {each.content for each in results(turn)} == {"1\topen words"}


async def test_no_search_or_edit_tells_what_such_a_file_holds(folder):
    def answers(text):
        paths = [".", ".ssh", "door", *SECRET.split(), *OTHER_NAMES]
        calls = [call("search_files", text=text, path=path) for path in paths]
        return ask(user_of(folder, *calls, call("edit_file", path=".env", old=text, new="")))

    right, wrong = [results((await answers(text)).turn) for text in ("hidden", "absent")]
    assert [each.content for each in right] == [each.content for each in wrong]
    assert "Use read_file" in right[3].content
    assert (
        "hidden" not in (await use(folder, "edit_file", path=".env", old="words", new="")).content
    )
