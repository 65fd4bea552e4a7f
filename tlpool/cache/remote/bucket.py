"""Named bytes in a remote. Each call has a deadline, and fails with one error that holds no credential."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tlpool.cache.remote.settings import RemoteSettings

if TYPE_CHECKING:
    from tlpool.cache.remote.clients import StoreClient

_CHUNK_BYTES = 1 << 20
_PAGE = 1000
_Answer = TypeVar("_Answer")


class RemoteError(Exception):
    """The remote cannot be read or written. Says why, as a clause."""


class Listed(NamedTuple):
    name: str
    size: int
    written: float


class Bucket:
    def __init__(self, settings: RemoteSettings) -> None:
        self._settings = settings
        self._client: StoreClient | None = None
        self._connecting = threading.Lock()

    def get(self, name: str, limit: int) -> bytes | None:
        """None if there is no such object. Little more than `limit` bytes of it are read."""

        def read(client: "StoreClient") -> bytes | None:
            data = bytearray()
            try:
                for chunk in client.get(name).stream(_CHUNK_BYTES):
                    data += chunk
                    if len(data) > limit:
                        break
            except Exception as error:
                # A public bucket that may not be listed answers 403 for what it lacks.
                hides = self._settings.is_web and "<Code>AccessDenied</Code>" in str(error)
                if hides or (isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error)):
                    return None
                raise
            return bytes(data)

        return self._call(read)

    def create(self, name: str, data: bytes) -> bool:
        """False if the name is taken."""

        def write(client: "StoreClient") -> bool:
            from obstore.exceptions import AlreadyExistsError

            try:
                client.put(name, data, mode="create")
            except AlreadyExistsError:
                return False
            except NotImplementedError:  # AWS_CONDITIONAL_PUT=disabled
                client.put(name, data, use_multipart=False)
            return True

        return self._call(write)

    def replace(self, name: str, data: bytes) -> None:
        self._call(lambda client: client.put(name, data, use_multipart=False))  # parts could be left behind

    def list(self, prefix: str) -> Iterator[Listed]:
        if self._settings.is_web:
            raise RemoteError("a web server cannot be listed. Name the bucket or the folder behind it")
        pages = self._call(lambda client: client.list(prefix, chunk_size=_PAGE))
        while page := self._call(lambda _: next(pages, None)):
            yield from (
                Listed(each["path"], each["size"], each["last_modified"].timestamp()) for each in page
            )

    def delete(self, name: str) -> None:
        def remove(client: "StoreClient") -> None:
            with contextlib.suppress(FileNotFoundError):  # another prune has it
                client.delete(name)

        self._call(remove)

    def _call(self, request: Callable[["StoreClient"], _Answer]) -> _Answer:
        """In a thread that can be left behind, since nothing ends a call to a mount that hangs."""
        answer: Future[_Answer] = Future()

        def ask() -> None:
            try:
                answer.set_result(request(self._connected()))
            except BaseException as error:  # obstore's panics are no Exception
                answer.set_exception(RemoteError(self._reason(error)))

        try:
            threading.Thread(target=ask, name="tlpool-remote", daemon=True).start()
            return answer.result(self._settings.seconds)
        except TimeoutError:
            raise RemoteError(self.too_slow()) from None
        except RuntimeError as error:  # no thread can be started
            raise RemoteError(str(error)) from None

    def too_slow(self) -> str:
        return f"it took over {self._settings.seconds:g} s. A larger TLPOOL_REMOTE_SECONDS allows more"

    def _connected(self) -> "StoreClient":
        with self._connecting:
            if self._client is None:
                from tlpool.cache.remote import clients

                self._client = clients.connect(self._settings)
            return self._client

    def _reason(self, error: BaseException) -> str:
        """A server's own words are left out: S3 quotes the request, with its key and token."""
        text = str(error)
        if status := re.search(r"status code: (\d{3}[\w ]{0,40})", text):
            code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text)
            reason = f"it answered {status[1].strip()}{f' ({code[1]})' if code else ''}"
            reason += ". Check the credentials" * status[1].startswith(("401", "403"))
        elif "kind: Timeout" in text:
            reason = self.too_slow()
        elif cause := re.search(r'Os \{[^}]*message: "(.+?)"|(InvalidCertificate)|"(dns error)"', text):
            reason = cause[cause.lastindex or 0]
        else:
            reason = text.partition("\n")[0].rpartition(" - ")[2]
        return self._settings.scrubbed(reason)[:300].rstrip(".") or type(error).__name__
