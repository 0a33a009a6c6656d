"""Secrets: the one rule for what is one, and how they are blanked wherever they turn up."""

import os
import re
import weakref
from collections.abc import Iterator
from urllib.parse import unquote

REDACTED = "[redacted]"

# Shorter values are placeholders such as "dummy", and blanking them would garble ordinary text.
_SHORTEST = 8
_PLACEHOLDERS = frozenset({"password", "postgres", "changeme", "placeholder", "anything"})


class Secret:
    """A value that `redact` blanks for as long as this object lives."""

    __slots__ = ("__weakref__", "_first", "value")

    def __init__(self, value: str) -> None:
        self.value = value
        # Each of a thousand agents may have a model of its own, yet their key is sought only once.
        if (first := _by_value.setdefault(value, self)) is not self:
            self._first = first
        elif len(value) >= _SHORTEST and value not in _PLACEHOLDERS:
            _live.add(weakref.ref(self, _live.discard))

    def __repr__(self) -> str:
        return REDACTED


_live: set[weakref.ref[Secret]] = set()
_by_value: weakref.WeakValueDictionary[str, Secret] = weakref.WeakValueDictionary()


def redact(text: str) -> str:
    """Return `text` without any secret that is in use."""
    found: list[str] = []
    for reference in tuple(_live):
        if (secret := reference()) and secret.value in text:
            found.append(secret.value)
    if found:
        # One secret may hold another, and blanking the inner one first would leave the rest.
        for value in sorted(found, key=len, reverse=True):
            text = text.replace(value, REDACTED)
    return text


# These three read a name as its words in lower case, with a space between them.
_SECRET_WORD = re.compile(
    r"(key|token|secret|credential|cookie|pass|pwd|auth)s?\b|passw|passphrase|passcode"
    r"|\b(secret(?!ar)|authori[sz]ation|authentication|bearer|(pat|pw|creds|jwt|sig)\b)"
)
_ORDINARY_WORD = re.compile(
    r"\b((mon|don|tur|hoc|hot|whis|pub|(public|sort|partition|cache|idempotency|git config) )keys?"
    r"|(by|com|ask)pass|max (\w+ )?tokens?)\b"
)
_ABOUT_A_SECRET = re.compile(
    r"(?<!secret) (url|uri)$|auth (user|server)$| (file|path|dir|sock|endpoint|host|domain|region"
    r"|name|username|email|client id|type|mode|method|provider|scopes?|issuer|audience|algorithm"
    r"|prefix|limit|budget|count|length|size|ttl|timeout|expiry)$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SWITCHES = frozenset({"", "true", "false", "yes", "no", "on", "off", "0", "1"})

# Each of these starts only at the start of a word, so that a long value takes linear time.
_SECRET_VALUES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # A URL's password, which may have a bare slash. Digits before a path are a port.
        r"://[^\s/:\[]*+:(?!\d*+[/?#])([^\s/]+|\S{1,200}?)@",
        r"^[\w.-]++:(\S+)@(?:tcp|unix)\(",  # Go's MySQL addresses have one too.
        r"https?://([\w-]{20,}+)@",  # A token can take the place of a URL's user.
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
        r"\bBearer +(?=[\w.~+/=-]*\d)([\w.~+/=-]{8,})",
        r"(?<![\w-])((?:sk-|sk_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza)[\w-]{20,})",
        r"(?<![\w-])(eyJ[\w-]++\.eyJ[\w-]++\.[\w-]+)",  # This is a JSON Web Token.
        r"(?s)PRIVATE KEY-----(.+?)(?:-----END|\Z)",
    )
]
# A setting inside a value, as in a query, a connection string, a list of headers or JSON.
_INNER_NAME = re.compile(r"""(?<![\w.*-])([\w.-]{1,100}+)(?:=|(: +)|["']: *(?=["']))""")
_INNER_VALUE = re.compile(r"""["']([^"']*)|((?:(?i:basic|bearer|token) )?[^\s&;,"']*)""")
_AFTER_SCHEME = re.compile(r"[A-Za-z][\w-]* +(\S+)")


def is_secret(name: str, value: object) -> bool:
    """Whether a setting's name says that the whole of its value is a secret."""
    if value is None or isinstance(value, bool) or not _is_secret_name(name):
        return False
    if name.lower().endswith("tokens"):  # That is most often a count.
        return isinstance(value, str) and looks_random(value)
    if not isinstance(value, str):
        return True
    # `PWD` and `GOOGLE_APPLICATION_CREDENTIALS` are places. A key too can start with a slash.
    is_place = os.path.isabs(value) and (name in ("PWD", "OLDPWD") or os.path.exists(value))
    return not is_place and value.lower() not in _SWITCHES


def _is_secret_name(name: str) -> bool:
    words = _ORDINARY_WORD.sub("_", " ".join(_WORD.findall(name)).lower())
    return bool(_SECRET_WORD.search(words)) and not _ABOUT_A_SECRET.search(words)


def looks_random(value: str) -> bool:
    """Whether it could be a key, and is no number, address or ordinary phrase."""
    if len(value) < 12 or not re.search("[A-Za-z]", value) or re.search(r"\s|://", value):
        return False
    return len(value) >= 20 or any(char.isdigit() for char in value)


def secrets_in(name: str, value: str) -> list[str]:
    """The secrets in a variable, header or other setting, by its name and by its value."""
    value = value.strip()
    found = [each.strip() for pattern in _SECRET_VALUES for each in pattern.findall(value)]
    for label, text in [(name, value), *_settings_in(value)]:
        if is_secret(label, text):
            is_header = "auth" in label.lower() or text.startswith("Bearer ")
            token = _AFTER_SCHEME.fullmatch(text) if is_header else None
            found.append(token[1] if token else text)
    return list(dict.fromkeys(form for each in found for form in (each, unquote(each))))


def _settings_in(value: str) -> Iterator[tuple[str, str]]:
    position = 0
    while name := _INNER_NAME.search(value, position):
        position = name.end()
        if _is_secret_name(name[1]) and (inner := _INNER_VALUE.match(value, position)):
            position, text = inner.end(), "".join(inner.groups(""))
            # A bare word after a colon is more often prose, such as "auth: refactor the login".
            if name[2] is None or " " in text or looks_random(text):
                yield name[1], text
