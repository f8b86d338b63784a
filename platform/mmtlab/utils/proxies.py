"""Keeps connections to this host away from the proxy that the environment names."""

import os

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def exempt_loopback_from_proxy() -> None:
    """Add `LOOPBACK_HOSTS` to `no_proxy`, for this process and those that it starts."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*":
        hosts = dict.fromkeys([*filter(None, exempt.split(",")), *LOOPBACK_HOSTS])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))
