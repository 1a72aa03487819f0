"""A request in the form that all services share, and the key that names it."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

import msgspec

from airflow_provider_llm._core.contract.errors import InputError, RowError

# Changing how a key is made bills every user again. tests/core/migrations/test_stored_formats.py pins it.
KEY_VERSION = 1
KEY_BYTES = 16
ID_LENGTH = 11  # the strictest rule that any service has had


class File(TypedDict):
    media_type: str
    data: str  # base64


class Message(TypedDict):
    role: str
    parts: list[str | File]


# Plain text, a conversation, or a body in the service's own form.
Content = str | list[Message] | dict[str, Any]


class Request(NamedTuple):
    id: str
    system: str | None
    content: Content

    @property
    def turns(self) -> list[Message]:
        if isinstance(self.content, dict):
            raise InputError("This model takes text or messages, but the prompt function returned a dict.")
        if isinstance(self.content, str):
            return [{"role": "user", "parts": [self.content]}]
        return self.content

    @property
    def text(self) -> str:
        """For tasks that take one text."""
        if not isinstance(self.content, str) or self.system:
            raise InputError("This task takes plain text: no system text, messages or attachments.")
        return self.content

    @property
    def files(self) -> list[File]:
        turns = self.content if isinstance(self.content, list) else []
        return [part for turn in turns for part in turn["parts"] if not isinstance(part, str)]


class Splice(NamedTuple):
    """An encoded request with gaps for its id and text, so that the rest is encoded only once."""

    head: bytes
    middle: bytes
    tail: bytes

    @classmethod
    def of(cls, encode: Callable[[Request], bytes], system: str | None) -> Splice | None:
        id_, text = secrets.token_hex(6)[:ID_LENGTH], secrets.token_hex(16)
        try:
            encoded = encode(Request(id_, system, text))
        except (RowError, UnicodeEncodeError):
            return None
        found = re.fullmatch(rb'(.*)%b(.*)"%b"(.*)' % (id_.encode(), text.encode()), encoded, re.DOTALL)
        return cls(*found.groups()) if found else None

    @property
    def frame_bytes(self) -> int:
        return sum(map(len, self)) + ID_LENGTH

    def fill(self, id_: str, text: str) -> bytes:
        return b"".join((self.head, id_.encode(), self.middle, msgspec.json.encode(text), self.tail))


def canonical(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[: 2 * KEY_BYTES]


def settings_digest(identity: Mapping[str, Any]) -> str:
    """Names everything that shapes an answer and is the same for all rows."""
    return digest([KEY_VERSION, identity])


def request_key(settings: str, system: str | None, content: bytes, *, is_text: bool) -> bytes:
    return hashlib.sha256(_key_prefix(settings, system, is_text) + content).digest()[:KEY_BYTES]


def text_keys(settings: str, system: str | None) -> Callable[[bytes], bytes]:
    """`request_key` for many texts with one system text."""
    prefix, sha256 = _key_prefix(settings, system, True), hashlib.sha256
    return lambda text: sha256(prefix + text).digest()[:KEY_BYTES]


def repeat_key(key: bytes, occurrence: int) -> bytes:
    """The key of a further sample of the same request."""
    return hashlib.sha256(b"%b#%d" % (key, occurrence)).digest()[:KEY_BYTES]


@lru_cache(maxsize=4)
def _key_prefix(settings: str, system: str | None, is_text: bool) -> bytes:
    return digest([settings, system, is_text]).encode()


def find_setting(body: Mapping[str, Any], names: tuple[str, ...]) -> float | None:
    """A numeric setting, which vendors put at the top of a body or one level down."""
    for holder in (body, *(value for value in body.values() if isinstance(value, Mapping))):
        for name in names:
            if isinstance(holder.get(name), int | float):
                return holder[name]
    return None


def encode_content(content: Content) -> bytes:
    try:
        return content.encode() if isinstance(content, str) else canonical(content)
    except UnicodeEncodeError:
        raise RowError("The prompt holds text that is not valid Unicode.", "bad_text") from None
    except TypeError as error:
        raise InputError(f"The prompt function returned a value that is not JSON: {error}") from None
