"""A remote's object: one entry, and its note if it has one.

    "tlpool object 1\\n"
    the SHA-256 of all that follows
    the HMAC-SHA-256 of the record, or 32 zero bytes
    one record, as in `admin/records.py`

The record holds the object's name, so that a signed object cannot be passed off as another.
"""

import hashlib
import hmac
import re
from typing import Annotated, NamedTuple

import msgspec

from tlpool.cache import notes
from tlpool.cache.admin import inventory, records
from tlpool.cache.admin.inventory import ItemKind
from tlpool.cache.remote import names
from tlpool.cache.remote.names import ObjectName
from tlpool.cache.remote.settings import KEY
from tlpool.core.messages import Entry

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20  # stored or inflated

_FIRST_LINE = b"tlpool object %d\n" % FORMAT_VERSION
_UNSIGNED = bytes(32)
_SIGNATURE_AT = len(_FIRST_LINE) + 32
_RECORD_AT = _SIGNATURE_AT + len(_UNSIGNED)


class ObjectRefused(Exception):
    """Says why, as a clause."""

    state = f"not signed with this {KEY}"  # of all such objects


class ObjectUnsigned(ObjectRefused):
    """It is whole, and a signed copy would serve all who can use it."""


class ObjectTooNew(ObjectRefused):
    """A later tlpool may use it, so it is neither replaced nor removed."""

    state = "of a newer format"


class ObjectDamaged(ObjectRefused):
    """It is of no use to anyone."""

    state = "damaged"


class Packed(NamedTuple):
    entry: Entry
    note: notes.Note | None = None


class _ObjectRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(max_length=600)]
    entry: records.Member
    note: Annotated[bytes, msgspec.Meta(max_length=records.MAX_PARSED_BYTES)] | None


def encode(name: ObjectName, packed: Packed, key: bytes) -> bytes:
    """Raises ObjectRefused for what `decode` would refuse."""
    note = msgspec.msgpack.encode(packed.note) if packed.note else None
    body = _ObjectRecord(str(name), records.Member.of(packed.entry), note)
    _checked(name, body)
    record = records.encode(body)
    _check_size(*records.SIZES.unpack_from(record))
    signed = (_signature(record, key) if key else _UNSIGNED) + record
    return _FIRST_LINE + hashlib.sha256(signed).digest() + signed


def decode(name: ObjectName, data: bytes, key: bytes) -> Packed:
    """Raises only ObjectRefused. With a key, nothing is inflated or parsed until the signature is checked."""
    if (first := re.match(rb"tlpool object (\d{1,9})\n", data)) and int(first[1]) > FORMAT_VERSION:
        raise ObjectTooNew(f"its format {int(first[1])} needs a newer tlpool")
    _check_size(len(data) - _RECORD_AT - records.SIZES.size, 0)
    signature, record = data[_SIGNATURE_AT:_RECORD_AT], data[_RECORD_AT:]
    start = _FIRST_LINE + hashlib.sha256(data[_SIGNATURE_AT:]).digest()
    if len(record) < records.SIZES.size or not data.startswith(start):
        raise ObjectDamaged("it is cut short or altered")
    if key and signature == _UNSIGNED:
        raise ObjectUnsigned(f"it is not signed, and {KEY} is set")
    if key and not hmac.compare_digest(signature, _signature(record, key)):
        raise ObjectRefused(f"it is signed, and not with this {KEY}")
    stored, size = records.SIZES.unpack_from(record)
    _check_size(stored, size)
    try:
        return _checked(name, records.decode(record[records.SIZES.size :], size, _ObjectRecord))
    except records.BadRecord as error:
        raise ObjectDamaged(str(error)) from None


def _checked(name: ObjectName, body: _ObjectRecord) -> Packed:
    entry = Entry(body.entry.path, dict(body.entry.files))
    if (body.name, entry.path) != (str(name), name.path):
        raise ObjectDamaged("it belongs under another name")
    if problem := records.obstacle(entry) or inventory.damage(name.kind, entry):
        raise ObjectDamaged(problem)
    if names.variant_of(entry) != name.variant:
        raise ObjectDamaged("it was built in another context than its name says")
    if body.note is None:
        return Packed(entry)
    problem = inventory.damage(ItemKind.NOTE, Entry(f"{notes.FOLDER}/{name.key}", {name.key: body.note}))
    if problem or len(body.note) > records.MAX_PARSED_BYTES:
        raise ObjectDamaged("its note cannot be used")
    return Packed(entry, notes.decode(body.note))


def _check_size(stored: int, size: int) -> None:
    if max(_RECORD_AT + records.SIZES.size + stored, size) > MAX_BYTES:
        raise ObjectDamaged(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")


def _signature(record: bytes, key: bytes) -> bytes:
    return hmac.digest(key, record, "sha256")
