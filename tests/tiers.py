"""The usual tier of the tests runs in CI. RANVIER_THOROUGH=1 adds the slow tests, and lengthens others."""

import os

import pytest

THOROUGH = bool(os.environ.get("RANVIER_THOROUGH"))
thorough_only = pytest.mark.skipif(not THOROUGH, reason="slow; set RANVIER_THOROUGH=1")
