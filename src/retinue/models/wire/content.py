"""Text and files, in the forms that requests carry them."""

from base64 import b64encode

from retinue.messages.parts import File

# Providers reject an empty message, and leaving it out would break the alternation of roles.
EMPTY = "(empty)"


def base64_of(file: File) -> str:
    return b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def as_text(file: File) -> str | None:
    """A text file's name and content, since few providers take one as an attachment."""
    if not file.media_type.startswith(("text/", "application/json")):
        return None
    text = file.data.decode(errors="replace")
    return f"{file.name}:\n{text}" if file.name else text or EMPTY
