"""Who may use the server. A browser lets any page send requests to this machine, so loopback alone is no guard."""

import hashlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.errors import InputError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")
_TOKEN = re.compile(r"[A-Za-z0-9._~-]{16,}")


@dataclass(frozen=True)
class Access:
    names: frozenset[str] = frozenset({"localhost"})
    any_address: bool = False
    """Whether a Host may be any IP address. It is names that another site can point at this machine."""
    token: str | None = None

    @classmethod
    def when_bound_to(cls, host: str, other_names: Sequence[str] = (), token: str | None = None) -> "Access":
        """A server that others can reach, directly or through a proxy, gets a token if it was given none."""
        if token and not _TOKEN.fullmatch(token):
            raise InputError("BURNISH_TOKEN must be 16 or more letters, digits and - . _ ~. Unset it to have one made.")
        address = _address(host)
        is_local = address.is_loopback if address else host.lower() == "localhost"
        own_names = [] if is_local else [host, socket.gethostname()]
        names = frozenset(name.lower() for name in ("localhost", *own_names, *other_names))
        if not token and (other_names or not is_local):
            token = secrets.token_urlsafe(24)
        return cls(names, not is_local, token or None)

    def allows_host(self, header: str) -> bool:
        if not (found := _HOST.fullmatch(header.lower())):
            return False
        name = found[1] or found[2]
        address = _address(name)
        return name in self.names or (address is not None and (address.is_loopback or self.any_address))

    def allows_token(self, given: str | None) -> bool:
        return self.token is None or secrets.compare_digest((given or "").encode(errors="replace"), self.token.encode())

    @property
    def cookie(self) -> str:
        """Cookies ignore ports, so two servers on one machine need two names."""
        return f"burnish-{hashlib.sha256((self.token or '').encode()).hexdigest()[:8]}"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
