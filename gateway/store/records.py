"""What names a record, and the rows that pass between the gateway and the ledger's SQL."""

import hashlib
import os
from typing import Any, Literal, NamedTuple, Protocol

INLINE = 128 * 1024  # A larger body stays out of batches, and is stored in parts.
PART = 1024 * 1024
Identity = tuple[str, str, str]  # Key, organization, caller.
SettleAction = Literal["done", "release", "unknown", "renew"]


class Scope(NamedTuple):
    """Whose key it is. `caller` starts with its kind, so no two kinds ever share a scope."""

    organization: str
    caller: str

    @classmethod
    def of(cls, kind: Literal["webhook", "queue", "step"], name: str) -> "Scope":
        return cls("", f"{kind}:{name}")  # A credential's organization is never empty.


def is_key(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) < 256 and text.isascii() and text.isprintable()


def storable(text: str) -> str:
    """Any text as a name that fits an index and a terminal. Different texts stay different."""
    if is_key(text) and not text.startswith("sha256:"):
        return text
    return "sha256:" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def new_owner() -> str:
    return os.urandom(16).hex()


class Body(Protocol):
    """Bytes that may be on disk."""

    size: int

    def read(self, start: int, most: int) -> bytes: ...


class Claim(NamedTuple):
    """`idempotency.claim`"""

    key: str
    organization: str
    caller: str
    owner: str
    ttl: float | None
    lease: float
    rerun: bool
    fingerprint: bytes | None = None
    twin: bytes | None = None
    request_id: str | None = None
    method: str | None = None
    path: str | None = None
    due_in: float | None = None
    size: int | None = None
    headers: bytes | None = None
    body: bytes | None = None

    def settlement(self, action: SettleAction, *members: Any, **named: Any) -> "Settlement":
        return Settlement(*self[:4], action, *members, **named)


class Found(NamedTuple):
    """`idempotency.found`"""

    state: Literal["claimed", "busy", "running", "unknown", "done", "pending", "dead", "discarded"]
    twin: bool  # The record is this request's twin, under another token.
    queued: bool  # The state is that of its message.
    owner: str
    fingerprint: bytes
    request_id: str
    status: int
    size: int | None
    headers: bytes
    body: bytes | None


class Settlement(NamedTuple):
    """`idempotency.settlement`"""

    key: str
    organization: str
    caller: str
    owner: str
    action: SettleAction
    status: int | None = None
    size: int | None = None
    headers: bytes | None = None
    body: bytes | None = None
    error: str | None = None
    lease: float | None = None
