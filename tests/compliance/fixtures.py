"""A plugin that gives the compliance tests their farm, and holders of its leases."""

import contextlib
import secrets

import pytest
from compliance.client import PROBE, VERSION, Holder, Op

from harness import ROOT


@pytest.fixture(scope="session")
def tested_farm(serve_session):
    """With --reuse, one worker serves test after test."""
    flags = ("--import", "compliance.envs", "--allow-code", "--reuse", "--workers", 3, "--cores", 2)
    return serve_session(*flags, environment={"PYTHONPATH": str(ROOT / "tests")})


@pytest.fixture
def control(tested_farm):
    with tested_farm.proxy() as proxy:
        yield proxy


@pytest.fixture
def take_lease(tested_farm, control):
    """Gives holders that have said HELLO, with these fields."""
    with contextlib.ExitStack() as stack:

        def take(env=PROBE, **fields):
            key = secrets.token_hex(16)
            (grant,) = control.lease(env=env, count=1, key=key, holder="a test", timeout=30, protocol=VERSION)
            holder = stack.enter_context(contextlib.closing(Holder(control, tested_farm.port, grant)))
            assert holder.hello(grant["ticket"], **fields).op == Op.HELLO
            return holder

        yield take


@pytest.fixture
def holder(take_lease):
    return take_lease()
