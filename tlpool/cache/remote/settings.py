"""Which remote to use, and with what credentials. It is plain data, which a client gives to the server."""

import hmac
import importlib.util
import os
import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import msgspec

from tlpool.errors import SetupError
from tlpool.process import limits

URL = "TLPOOL_REMOTE"
READ_ONLY = "TLPOOL_REMOTE_READ_ONLY"
KEY = "TLPOOL_REMOTE_KEY"
THREADS = 32  # requests at once

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "GOOGLE_BASE_URL")
_PROXIES = r"(?i:(HTTPS?|ALL|NO)_PROXY)|SSL_CERT_FILE"
_VARIABLES = {
    "s3": re.compile(rf"AWS_\w+|{_PROXIES}"),
    "gs": re.compile(rf"GOOGLE_\w+|{_PROXIES}"),
    "https": re.compile(_PROXIES),
    "http": re.compile(_PROXIES),
}
_FILES = re.compile(r"\w+_FILE|GOOGLE_(APPLICATION_CREDENTIALS|SERVICE_ACCOUNT(_PATH)?)")
_IN_REQUESTS = re.compile(r"AWS_(ACCESS_KEY_ID|(SESSION_)?TOKEN|(DEFAULT_)?REGION)|GOOGLE_BEARER_TOKEN")
_SECRETS = re.compile(r"(?i)\w*(KEY|TOKEN|SECRET|PROXY|URI)\w*")
_CREDENTIALS = re.compile(r"(AWS|GOOGLE)_\w*(KEY|TOKEN|CREDENTIALS|SERVICE_ACCOUNT)\w*")
_KINDS = "Give s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, https://HOST/PATH or a folder."


class RemoteSettings(msgspec.Struct, frozen=True):
    url: str  # or a folder's absolute path
    read_only: bool = False
    key: bytes = b""
    variables: tuple[tuple[str, str], ...] = ()  # the store's own, credentials among them
    seconds: float = 5.0  # the longest that a job waits for it

    def __str__(self) -> str:
        """Without the password or the query that a URL may hold."""
        if not self.scheme:
            return self.url
        parts = urlsplit(self.url)
        return f"{self.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def __repr__(self) -> str:
        return f"RemoteSettings({self})"

    @property
    def scheme(self) -> str:
        """Empty for a folder."""
        return "" if self.url.startswith("/") else self.url.partition(":")[0]

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def endpoint(self) -> str:
        return next(filter(None, map(dict(self.variables).get, _ENDPOINTS)), "").rstrip("/")

    def fingerprint(self) -> str:
        """Equal where an upload would go to the same place with the same signature."""
        return hmac.digest(self.key, ascii((self.url, self.endpoint)).encode(), "sha256").hex()

    def scrubbed(self, text: str) -> str:
        secrets = [value for name, value in self.variables if _SECRETS.fullmatch(name)]
        text = re.sub(r"\w+://\S+", "its address", text)
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def current(url: str | os.PathLike[str] | None = None, read_only: bool = False) -> RemoteSettings | None:
    """With no `url`, the variable's. An empty one means no remote."""
    text = (os.environ.get(URL, "") if url is None else os.fspath(url)).strip()
    if not text:
        return None
    bare = RemoteSettings(checked_url(text))
    if importlib.util.find_spec("obstore") is None:
        raise SetupError("A remote needs obstore. Run `pip install obstore`.")
    wanted = _VARIABLES.get(bare.scheme)
    given = {name: value.strip() for name, value in os.environ.items() if wanted and wanted.fullmatch(name)}
    return RemoteSettings(
        bare.url,
        read_only or read_only_variable() or bare.is_web,
        os.fsencode(os.environ.get(KEY, "").strip()),
        tuple((name, _checked_variable(name, value)) for name, value in sorted(given.items()) if value),
        limits.remote_seconds(),
    )


def without_credentials(env: Mapping[str, str]) -> dict[str, str]:
    """Without those of any kind of bucket, whether or not this process has a remote."""
    return {name: value for name, value in env.items() if not _CREDENTIALS.fullmatch(name)}


def checked_url(text: str, base: str | os.PathLike[str] = "") -> str:
    """A folder is relative to `base`. No message repeats a URL, since it may hold a password."""
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    if not re.match(r"[a-zA-Z][\w+.-]*://", text):
        if re.match(r"(?i)(s3|gs|https?):", text):
            raise SetupError(f"The remote's URL lacks its `//`. {_KINDS}")
        return os.path.abspath(os.path.join(base, os.path.expanduser(text)))
    if scheme == "file" and rest.startswith("/"):
        return os.path.abspath(unquote(rest))
    if scheme not in _VARIABLES:
        raise SetupError(f"tlpool knows no such remote as this {scheme}:// one. {_KINDS}")
    if scheme in ("s3", "gs"):
        if not re.fullmatch(r"[\w.-]+(/(?!\.\.?(/|$))[^/?#\x00-\x1f]+)*/*", rest, re.ASCII):
            raise SetupError(
                f"The remote is not of the form {scheme}://BUCKET/PREFIX. Credentials go in variables."
            )
    elif not _is_web_address(text):
        raise SetupError(f"The remote's URL is not of the form {scheme}://HOST/PATH.")
    return f"{scheme}://{rest if '?' in rest else rest.rstrip('/')}"


def _checked_variable(name: str, value: str) -> str:
    """obstore panics on what no request can hold."""
    if name in _ENDPOINTS and not _is_web_address(value):
        raise SetupError(f"{name} is not of the form https://HOST or http://HOST:PORT.")
    if _IN_REQUESTS.fullmatch(name) and not re.fullmatch(r"[!-~]+", value):
        raise SetupError(f"{name} holds a space or another character that it cannot have.")
    return os.path.abspath(value) if _FILES.fullmatch(name) else value  # the server works in another folder


def _is_web_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return bool(re.fullmatch(r"(?i)https?://[!#-;=?-~]+", text) and parts.hostname and parts.port != 0)
    except ValueError:
        return False


def read_only_variable() -> bool | None:
    word = os.environ.get(READ_ONLY, "").strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise SetupError(f"{READ_ONLY} must be 1 or 0, not {word!r}.")
    return word in ("1", "true", "yes", "on") if word else None
