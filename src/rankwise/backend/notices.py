"""What the backend tells a user without being asked."""

import logging
from functools import cache

log = logging.getLogger("rankwise")


@cache
def say_once(message: str) -> None:
    log.warning(message)
