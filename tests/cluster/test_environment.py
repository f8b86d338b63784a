"""The proxy exemptions that keep a local Ray's connections on this host."""

import os

import pytest

from mmtlab.utils.proxies import exempt_loopback_from_proxy


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "127.0.0.1,localhost,::1"),
        ({"NO_PROXY": ".example.org,localhost"}, ".example.org,localhost,127.0.0.1,::1"),
        ({"no_proxy": "*"}, "*"),
    ],
)
def test_existing_proxy_exemptions_are_preserved(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    exempt_loopback_from_proxy()
    assert os.environ["no_proxy"] == expected
