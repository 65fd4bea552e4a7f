"""Reading the TOML files that users write."""

import re
import tomllib
from pathlib import Path
from typing import Any

from tlpool.errors import SetupError

MAX_BYTES = 16 << 20
MAX_KEY_PARTS = 32  # tomllib's time and memory grow with the square of this
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\."""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}){{{MAX_KEY_PARTS}}}", re.M)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(f"{path}: the file is larger than the limit of {MAX_BYTES >> 20} MiB.")
        if _LONG_KEY.search(text := data.decode("utf-8-sig")):
            raise SetupError(f"{path}: a dotted key has more than {MAX_KEY_PARTS} parts.")
        return tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path}: not valid TOML: {error}.{_line_of(error, text)}") from None
    except SetupError:
        raise
    except ValueError:
        raise SetupError(f"{path}: a number has too many digits.") from None
    except RecursionError:
        raise SetupError(f"{path}: values are nested too deeply.") from None


def _line_of(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Escaped, so that a pasted no-break space or curly quote can be seen."""
    if not (found := re.search(r"at line (\d+), column \d+\)$", str(error))):
        return ""
    line = text.split("\n")[int(found[1]) - 1].removesuffix("\r")
    return f" The line is {line[:200]!a}."
