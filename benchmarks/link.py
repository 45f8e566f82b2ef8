"""Two network namespaces joined by a shaped link, as a stand-in for two machines. It needs root."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

DEVICE = "wire"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
_CARRIER_SECONDS = 1.2  # MPI ignores a link until it is running, which Linux says up to a second late
# MPICH and gloo would otherwise see one machine, and use its memory or its loopback device.
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": DEVICE,
    "GLOO_SOCKET_IFNAME": DEVICE,
}


@dataclass(frozen=True)
class Link:
    """The names of its two namespaces."""

    ends: tuple[str, ...]

    def programs(self, *program: object) -> list[str]:
        """The arguments of `mpiexec` that run a program at each end."""
        first, second = (["-n", "1", "ip", "netns", "exec", end, *map(str, program)] for end in self.ends)
        return [*first, ":", *second]

    def cut(self) -> None:
        """Drop every packet from now on, with no word to either end, as a pulled cable further off does."""
        for end in self.ends:
            _run("tc", "-n", end, "qdisc", "replace", "dev", DEVICE, "root", "pfifo", "limit", "0")


def bytes_sent() -> int:
    """By this end of the link, headers included; 0 outside."""
    counter = Path("/sys/class/net", DEVICE, "statistics/tx_bytes")
    return int(counter.read_text()) if counter.exists() else 0


@contextmanager
def link(rate: str = "1gbit") -> Iterator[Link]:
    """The rate holds in each direction. After a pause, 128 kB pass at once."""
    ends = tuple(f"ranvier-{os.getpid()}-{side}" for side in "ab")
    with ExitStack() as stack:
        for end in ends:
            _run("ip", "netns", "add", end)
            stack.callback(_run, "ip", "netns", "delete", end)
        _run("ip", "-n", ends[0], "link", "add", DEVICE, "type", "veth", "peer", DEVICE, "netns", ends[1])
        for end, address in zip(ends, ADDRESSES, strict=True):
            _run("ip", "-n", end, "address", "add", f"{address}/24", "dev", DEVICE)
            for device in (DEVICE, "lo"):
                _run("ip", "-n", end, "link", "set", device, "up")
            shaping = "tbf", "rate", rate, "burst", "128kb", "latency", "50ms"
            _run("tc", "-n", end, "qdisc", "add", "dev", DEVICE, "root", *shaping)
        time.sleep(_CARRIER_SECONDS)
        yield Link(ends)


def _run(*command: str) -> None:
    subprocess.run(command, check=True)
