"""Bytes to text, for files as people save them."""

import logging

guesses = logging.getLogger("retinue.encodings")

# Unicode, then the code pages of Windows. Of two readings that look alike, the earlier one wins.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_ENCODINGS = [
    *_UNICODE, "cp1252", "cp1251", "cp1250", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257",
    "cp932", "gb18030", "cp949", "cp950",
]  # fmt: skip


def encoding_of(data: bytes, source: str | None = None, way_out: str = "save it as UTF-8") -> str:
    """The name of a codec, which also drops any BOM. Raises `ValueError` if `data` is not text.

    A code page is only a guess. Given the `source`, it logs letters by which a person can check it.
    """
    from charset_normalizer import CharsetMatch, from_bytes

    def doubt(match: CharsetMatch) -> tuple[float, int]:
        rank = min(map(_ENCODINGS.index, match.could_be_from_charset))
        return 0 if rank < len(_UNICODE) else match.chaos, rank

    # No threshold, since valid Unicode is right however odd it looks.
    matches = from_bytes(data, threshold=1e9, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    if not matches or "\0" in str(best := min(matches, key=doubt)):
        raise ValueError("it is not text in any known encoding")
    name = _ENCODINGS[doubt(best)[1]]
    if source is not None and name not in _UNICODE:
        letters = "".join(dict.fromkeys(char for char in str(best) if not char.isascii()))[:12]
        message = "Reading %s as %s, which gives %r. If those letters are wrong, %s."
        guesses.warning(message, source, name, letters, way_out)
    return "utf_8_sig" if name == "utf_8" else name


def decode(data: bytes, source: str | None = None) -> str:
    return data.decode(encoding_of(data, source))
