"""URLs and the errors of file systems, as a message may show them."""

import re


def reason(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"{shown(text.splitlines()[0]):.200}"


def shown(text: str) -> str:
    """Hide the password in a URL."""
    return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1:***@", text)
