"""Sends every test here to the sandbox. Fixtures would run outside too, so use none."""

import pytest

from . import sandbox


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not sandbox.is_inside():
        sandbox.run_test(pyfuncitem.nodeid)
        return True
