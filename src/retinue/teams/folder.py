"""Which files the tools pass over: those that git ignores, and those that usually hold secrets."""

import codecs
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import translate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import trio

from retinue.checks import STORE_FILE, identity_of, is_store_file
from retinue.messages.decoding import decode, encoding_of
from retinue.tools.tool import CallFailed

if TYPE_CHECKING:
    from pathspec import Pattern


_MAX_RULES_BYTES = 2**20
_CLASSES = {"digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z"}

_SECRET_FILES = """
    .env .env[._-]* *.env *.env.local .envrc .envrc.* .flaskenv .dev.vars .secrets *.secret
    *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx
    id_rsa* id_dsa* id_ecdsa* id_ed25519*
    .netrc _netrc .npmrc .pypirc .pgpass .my.cnf .htpasswd .git-credentials .vault-token kubeconfig
    credentials credentials.json .credentials.json client_secret*.json service[_-]account*.json
    secrets.json secrets.toml secrets.yaml secrets.yml
    *.tfvars *.tfvars.json *.tfstate *.tfstate.backup
"""
_SECRET_FILE = re.compile("|".join(map(translate, _SECRET_FILES.split())))
_SECRET_PLACE = re.compile(
    r"/(\.(ssh|aws|gnupg|kube|secrets|env\.d)/|\.docker/config\.json$|\.git/(.+/)?config$)"
)
_PUBLIC = (".example", ".sample", ".template", ".dist", ".pub")


def is_secret_name(path: Path) -> bool:
    if (name := path.name.lower()).endswith(_PUBLIC):
        return False
    # These are the copies that editors and file managers make.
    name = re.sub(r"^#|(#|~|\.(bak|old|orig|txt)|( -)? copy( \d+)?| \(\d+\))$", "", name)
    return bool(_SECRET_FILE.match(name) or _SECRET_PLACE.search(path.as_posix().lower()))


class _Rule(NamedTuple):
    start: int  # where, in an absolute path, the part below the rule's own folder begins
    pattern: "Pattern"
    folders_only: bool


class Rules(NamedTuple):
    """The lines of `.gitignore` files that hold in one folder. The first that matches decides."""

    rules: tuple[_Rule, ...] = ()
    are_off: bool = False

    @classmethod
    def above(cls, start: Path, root: Path) -> "Rules":
        """Those that a walk from `start` inherits. None hold if it is itself ignored."""
        way = [start, *start.parents]
        top = next((at for at, each in enumerate(way) if os.path.exists(each / ".git")), None)
        rules = cls()
        for at in range(way.index(root) if top is None else top, 0, -1):
            rules = rules.inside(way[at])
            if rules.ignore(way[at - 1]):
                return cls(are_off=True)
        return rules

    def inside(self, folder: Path) -> "Rules":
        if self.are_off:
            return self
        outer = self.rules
        if os.path.exists(folder / ".git"):  # a repository takes no rules from around it
            outer = _read(folder / ".git/info/exclude", folder)
        return Rules(_read(folder / ".gitignore", folder) + outer)

    def ignore(self, path: Path) -> bool:
        name = f"{path.as_posix()}\0"
        for start, pattern, folders_only in self.rules:
            if pattern.match_file(name[start:]) and (path.is_dir() or not folders_only):
                return bool(pattern.include)
        return False


def _read(file: Path, folder: Path) -> tuple[_Rule, ...]:
    """As in git, a link is not followed, and a line that makes no sense matches nothing."""
    try:
        if file.is_symlink() or not file.is_file() or is_store_file(file):
            return ()
        with file.open("rb") as source:
            text = decode(source.read(_MAX_RULES_BYTES))
    except (OSError, ValueError):
        return ()

    from pathspec import GitIgnoreSpec

    start, rules = len(folder.as_posix().rstrip("/")) + 1, []
    for line in reversed(text.splitlines()):
        line = re.sub(r"(?<!\\) +$", "", line)
        line = re.sub(r"\[:(\w+):\]", lambda name: _CLASSES.get(name[1], ""), line)
        # The library also matches all that lies below a match, where git tests each name on the way
        # by itself. A NUL after both the pattern and the path leaves it only the last name.
        own = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/")) + "\0"
        with suppress(ValueError, re.error):
            (pattern,) = GitIgnoreSpec.from_lines([own]).patterns
            if line and pattern.include is not None:
                rules.append(_Rule(start, pattern, line.endswith("/")))
    return tuple(rules)


# FOLD: The one folder that the file tools may touch. Every path passes through `Folder.locate`.

MAX_FILE_BYTES = 32 * 2**20

# What programs make. A walk leaves these out unless it starts inside one.
_GENERATED = frozenset(
    {".git", ".hg", ".svn", ".venv", "venv", "node_modules", "__pycache__", ".tox"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache"}
)
# UTF-32's comes first, because UTF-16's is its beginning.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8",
}  # fmt: skip

Identities: TypeAlias = dict[Path, set[tuple[int, int]]]  # of the secret files, by folder


class Saved(NamedTuple):
    """A file's text, with its own line endings, and how it was turned into bytes."""

    text: str = ""
    encoding: str = "utf-8"
    bom: bytes = b""

    @classmethod
    def of(cls, data: bytes) -> "Saved":
        """Raises `ValueError` if `data` is not text."""
        bom = next((each for each in _BOMS if data.startswith(each)), b"")
        encoding = _BOMS.get(bom, encoding_of(data).removesuffix("-sig"))
        return cls(data[len(bom) :].decode(encoding), encoding, bom)

    def encode(self, text: str) -> bytes:
        return self.bom + text.encode(self.encoding)


class Folder:
    """Its methods block, and belong in one of trio's threads."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def locate(self, name: str) -> Path:
        """The real path, after every link, if that is inside the folder."""
        try:
            path = Path(os.path.realpath(self.root / name, strict=False))
            # `realpath` gives up at a loop of links, and leaves the rest of the name unresolved.
            is_real = not any(map(os.path.islink, (path, *path.parents)))
        except ValueError:
            raise CallFailed(f"{name!r} is not a valid path.") from None
        if not (is_real and path.is_relative_to(self.root)):
            raise CallFailed(f"{name!r} does not lead to a place inside the folder.")
        return path

    def walk(self, name: str) -> Iterator[str]:
        """The files at or below `name`, in order. It does not descend through links."""
        start = self.locate(name)
        if not stat.S_ISDIR(start.stat().st_mode):
            _check_not_store(name, start)
            yield start.relative_to(self.root).as_posix()
        inherited = {str(start): Rules.above(start, self.root)}
        for parent, folders, files in os.walk(start):
            trio.from_thread.check_cancelled()
            here = Path(parent)
            rules = inherited.pop(parent).inside(here)
            folders[:] = sorted(
                each for each in set(folders) - _GENERATED if not rules.ignore(here / each)
            )
            inherited |= {os.path.join(parent, each): rules for each in folders}
            for file in sorted(files):
                trio.from_thread.check_cancelled()
                if not (rules.ignore(path := here / file) or is_store_file(path)):
                    yield path.relative_to(self.root).as_posix()

    def holds_secrets(self, name: str, known: Identities) -> bool:
        """Whether files of this name usually do, or of another name that leads to the same file.

        Other names are sought in the folders on the way to it. `known` keeps what they gave.
        """
        path = self.locate(name)
        if is_secret_name(path) or is_secret_name(Path(os.path.normpath(self.root / name))):
            return True
        identity = identity_of(path)
        for folder in path.parents[: len(path.parts) - len(self.root.parts)]:
            if folder not in known:
                known[folder] = set()
                with suppress(OSError):
                    secret = [each for each in folder.iterdir() if is_secret_name(each)]
                    known[folder] = {identity_of(each) for each in secret if each.exists()}
            if identity in known[folder]:
                return True
        return False

    def read(self, name: str) -> bytes:
        path = self.locate(name)
        _check_not_store(name, path)
        _check_regular(name, path)
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise CallFailed(f"{name!r} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        return data

    def lines(self, name: str) -> list[str]:
        try:
            text = decode(self.read(name))
        except ValueError:
            raise CallFailed(f"{name!r} is not a text file.") from None
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text.removesuffix("\n").split("\n") if text else []

    def write(self, name: str, data: bytes) -> None:
        """A crash leaves the old content or the new, and a hard link carries neither outside."""
        path = self.locate(name)
        for each in (path, *path.parents):  # a folder too could take the place of a journal
            _check_not_store(name, each)
        if exists := path.exists():
            _check_regular(name, path)
            if not os.access(path, os.W_OK):
                raise CallFailed(f"{name!r} is read-only.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".retinue-{os.urandom(8).hex()}")
        try:
            with draft.open("xb") as file:
                if exists:
                    draft.chmod(stat.S_IMODE(path.stat().st_mode))
                file.write(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _check_not_store(name: str, path: Path) -> None:
    if is_store_file(path):
        raise CallFailed(f"{name!r} {STORE_FILE}")


def _check_regular(name: str, path: Path) -> None:
    """To open a pipe or a device could block for ever."""
    if stat.S_ISDIR(mode := path.stat().st_mode):
        raise CallFailed(f"{name!r} is a folder. Name a file in it.")
    if not stat.S_ISREG(mode):
        raise CallFailed(f"{name!r} is not a regular file.")
