"""Marks for the tests that cannot run everywhere."""

import os

import pytest

UNDER_WINE = os.name == "nt" and "WINEPREFIX" in os.environ


def posix_only(reason):
    return pytest.mark.skipif(os.name != "posix", reason=reason)


def not_under_wine(reason):
    return pytest.mark.skipif(UNDER_WINE, reason=reason)


needs_polars = not_under_wine("Polars does not load under Wine 8")
deletes_open_files = posix_only("Windows lets nobody delete or replace a file that a run has open")
