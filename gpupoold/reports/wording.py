"""The sentences and tables that the text and the page share."""


def printable(text: str) -> str:
    """A name may be anything, and must not get to drive the terminal or turn the text around."""
    return "".join(each if each.isprintable() else " " for each in text)
