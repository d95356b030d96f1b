"""Which of this machine's names and addresses a job uses."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Iterable

from anyshard.errors import InputError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def names_this_machine(host: str) -> bool:
    """Decide without asking a name server."""
    host, own = host.rpartition("@")[2].lower(), socket.gethostname().lower()
    try:
        ipaddress.IPv4Address(host)
    except ValueError:
        short = "." not in host or "." not in own
        return host in ("localhost", own) or (short and host.partition(".")[0] == own.partition(".")[0])
    return can_listen_on(host)


def can_listen_on(host: str) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind((host, 0))
        return True
    return False


def address_towards(host: str) -> str:
    """Return the address from which this machine would reach `host`. Nothing is sent to it."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host.rpartition("@")[2], 9))
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"there is no route to {host} ({error}); check the name.") from None


def outward_address(hosts: Iterable[str]) -> str:
    """Return the address towards the first of `hosts` that is not reached over loopback, or else a loopback one."""
    found, problem = None, None
    for host in hosts:
        try:
            if not is_loopback(found := address_towards(host)):
                break
        except InputError as error:
            problem = error
    if problem and not found:
        raise problem
    return found or LOOPBACK


def listening_address(name: str, peers: Iterable[str]) -> str:
    """Return where to listen so that `peers` reach this machine by that name.

    Debian points a machine's own name at loopback, which is not what the name means on other machines.
    """
    address = socket.gethostbyname(name)
    if not is_loopback(address) or name in (address, "localhost"):
        return address
    return outward_address([name, *peers])


def own_address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return LOOPBACK


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    """Return the interface to which gloo must keep, lest it listen wherever the host's name happens to point."""
    if is_loopback(address):
        return "lo" if sys.platform == "linux" else "lo0"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if (
                    socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])
                    == address
                ):
                    return name
    return None
