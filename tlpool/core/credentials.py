"""Keeping credentials out of what is logged, shown or saved."""

import os
import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"(?i)KEY|TOKEN|SECRET|PASSW|CREDENTIAL")
_URL = re.compile(r"""(://|\bhttps?:(?!//))(?:[^\s'"]*@)?([^\s?'"]*)(?:\?[^\s'"]*)?""", re.I)
_SHORTEST = 8  # a shorter value is a switch, as in TOKENIZERS_PARALLELISM=false


def hidden(text: str, env: Mapping[str, str] = os.environ) -> str:
    """Without a URL's user, password and query, or the value of a variable that is named like a secret."""
    secrets = [env.get(name, "") for name in list(env) if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return _URL.sub(r"\1\2", text)


def left_out(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that hold none. A small number is none, as in MAX_TOKENS=4096."""
    return {
        name: value
        for name, value in env.items()
        if (value.isdigit() and len(value) < _SHORTEST)
        or (not _SECRET_NAME.search(name) and hidden(value) == value)
    }
