"""Tests that need something from outside the project."""

import os

import pytest


def skip_without(what):
    """CI has all of it, and there a missing part fails the test."""
    assert not os.environ.get("SWEEPER_TEST_EVERYTHING"), f"needs {what}"
    pytest.skip(f"needs {what}")
