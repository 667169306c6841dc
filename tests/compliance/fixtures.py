"""A plugin that runs each compliance test against this checkout's farm, and against each release's."""

import contextlib
import secrets

import pytest
from compatibility.farms import Farm
from compatibility.releases import CHECKOUT, EACH_RELEASE, install
from compliance.client import PROBE, Holder, Op


@pytest.fixture(scope="session", params=["checkout", *EACH_RELEASE])
def tested_version(request, tmp_path_factory):
    return CHECKOUT if request.param == "checkout" else install(request.param, tmp_path_factory)


@pytest.fixture(scope="session")
def tested_farm(tested_version, tmp_path_factory):
    """With --reuse, one worker serves test after test."""
    flags = ("--import", "compliance.envs", "--allow-code", "--reuse", "--workers", 3, "--cores", 2)
    with contextlib.closing(Farm(tested_version, tmp_path_factory.mktemp("farm"), *flags)) as farm:
        yield farm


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
            (grant,) = control.lease(env=env, count=1, key=key, holder="a test", timeout=30, protocol=1)
            holder = stack.enter_context(contextlib.closing(Holder(control, tested_farm.port, grant)))
            assert holder.hello(grant["ticket"], **fields).op == Op.HELLO
            return holder

        yield take


@pytest.fixture
def holder(take_lease):
    return take_lease()
