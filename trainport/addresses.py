"""Where a service is by default, and which hosts are this machine."""

from ipaddress import IPv4Address, IPv6Address, ip_address

DEFAULT_URL = "http://127.0.0.1:8000"


def is_loopback(host: str) -> bool:
    if address := _as_address(host):
        return address.is_loopback
    return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def is_this_machine(host: str) -> bool:
    """Whether a call to it stays here, as one to 0.0.0.0 does too. No proxy could deliver it."""
    address = _as_address(host)
    return is_loopback(host) or bool(address and address.is_unspecified)


def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
