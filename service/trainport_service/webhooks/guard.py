"""Which addresses a webhook may reach, lest users make the service call its own network."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from trainport.refusal import Refusal
from trainport_service.errors import CannotStart, quoted

Address = IPv4Address | IPv6Address

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# What `is_global` lets through, in some releases of Python or in all.
_NOT_PUBLIC = [
    ip_network("192.0.0.0/24"),  # Protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("168.63.129.16/32"),  # Azure's address for the host of a virtual machine
    ip_network("2001::/23"),  # Teredo, which wraps an IPv4 address, and other protocols
    ip_network("2002::/16"),  # 6to4, likewise
    ip_network("3fff::/20"),  # Documentation
]
ADVICE = "Use a public address, or ask the operator to name its network in --allow-webhooks-to."


class Guard:
    def __init__(self, allowed: str | None) -> None:
        names = [name.strip() for name in (allowed or "").split(",")]
        try:
            self._allowed = [ip_network(name) for name in names if name]
        except ValueError as error:
            raise CannotStart(
                f"--allow-webhooks-to: {error}. Give networks such as 10.1.0.0/16,127.0.0.1."
            ) from None

    def permits(self, address: Address) -> bool:
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return _is_public(address) or any(address in network for network in self._allowed)

    def check_url(self, text: str | None) -> None:
        """Refuse at submit what is sure to fail. A name is judged only when it is called."""
        if text is None:
            return
        url = parse_url(text)
        if url is None:
            raise Refusal("webhook", "This is not a URL. Write it as https://HOST/PATH.")
        if url.userinfo:
            raise Refusal("webhook", "Every user can read a job, so leave out the password.")
        known = _without_lookup(host_of(url))
        if known and not any(map(self.permits, known)):
            raise Refusal("webhook", f"{quoted(host_of(url))} is not a public address. {ADVICE}")


def parse_url(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, ValueError):
        return None
    return url if url.raw_host and (url.port is None or 0 < url.port < 2**16) else None


def host_of(url: httpx.URL) -> str:
    return url.raw_host.decode("ascii")


def _is_public(address: Address) -> bool:
    if address in _NAT64:
        return _is_public(IPv4Address(address.packed[-4:]))
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    is_listed = any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not address.is_multicast and not is_listed


def _without_lookup(host: str) -> list[Address]:
    with suppress(ValueError):
        return [ip_address(host)]
    with suppress(OSError):  # Such as 2130706433 and 0x7f.1.
        return [IPv4Address(socket.inet_aton(host))]
    if host.removesuffix(".").rpartition(".")[2] == "localhost":
        return [ip_address("127.0.0.1"), ip_address("::1")]
    return []
