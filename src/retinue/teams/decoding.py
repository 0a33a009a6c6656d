"""Bytes to text, for files as people save them."""


def decode(data: bytes) -> str:
    """The text without its BOM. Raises `ValueError` if the bytes are not text."""
    from charset_normalizer import from_bytes

    if (match := from_bytes(data, preemptive_behaviour=False).best()) is None:
        raise ValueError("it is not text in any known encoding")
    return str(match)
