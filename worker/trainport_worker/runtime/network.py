"""Finds the address and the interface at which other workers' ranks reach this one's."""

import socket
from ipaddress import ip_address

import psutil

from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import Network

_ANY_PORT = 9


def unreachable_message(trouble: str) -> str:
    return (
        f"{trouble} The workers of one job must reach each other on every TCP port. Check the "
        "firewalls, and give each worker an --advertise-host that the others can reach."
    )


def find_network(worker: str, advertised: str | None, service_host: str) -> Network:
    try:
        hosts = _resolve(advertised) if advertised else [_address_towards(service_host)]
    except (OSError, UnicodeError) as error:
        trouble = f"{worker} cannot look up or reach {advertised or service_host!r}: {error}."
        raise JobFailure("unreachable", unreachable_message(trouble)) from error
    interfaces = {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
    }
    for host in hosts:
        if interface := "lo" if ip_address(host).is_loopback else interfaces.get(host):
            return Network(host=host, interface=interface)
    trouble = f"{worker} advertises {hosts[0]}, which none of its own interfaces has."
    raise JobFailure("unreachable", unreachable_message(trouble))


def _resolve(host: str) -> list[str]:
    """IPv4 first, as gloo does on an interface that has both kinds."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]


def _address_towards(host: str) -> str:
    address = _resolve(host)[0]
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        # This only picks a route. Nothing is sent.
        probe.connect((address, _ANY_PORT))
        return str(probe.getsockname()[0])


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
