"""The bearer token."""

import hmac
import re
from hashlib import sha256

from retinue.checks import invalid
from retinue.messages.secrets import Secret

_FITS_A_HEADER = re.compile(r"[!-~]+")


class Token:
    def __init__(self, value: str, name: str = "The token") -> None:
        if not (isinstance(value, str) and _FITS_A_HEADER.fullmatch(value)):
            raise invalid(
                f"{name} must be ASCII text that is not empty and has no spaces, such as "
                "secrets.token_urlsafe() makes."
            )
        self._secret = Secret(value)  # errors leave it out for as long as this lives
        self._digest = sha256(value.encode()).digest()

    def is_in(self, authorization: str) -> bool:
        """Digests are compared, so that the time taken does not even show the token's length."""
        scheme, _, given = authorization.partition(" ")
        matches = hmac.compare_digest(sha256(given.strip().encode()).digest(), self._digest)
        return matches and scheme.lower() == "bearer"
