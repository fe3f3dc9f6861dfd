"""Registers the backend with torch."""


def register() -> None:
    pass
