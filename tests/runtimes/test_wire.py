"""What needs no other Python: the guest's messages, and what an "@" means."""

import io

import numpy as np
import pytest

import guest_sims
from farm.worker.config import Config, Runtime
from farm.worker.guest import wire
from farm_client import UnknownEnv
from harness import assert_same


def read(data, stray=len):
    return wire.read(io.BytesIO(data), stray, wire.Described)


def test_values_come_back_as_they_were_after_whatever_was_printed():
    values, printed = [one for one in guest_sims.values() if type(one) is not guest_sims.Point], []
    assert_same(read(b"a banner\nhalf a li" + wire.dumps(values, repr), printed.append), values)
    assert printed == [b"a banner\n", b"half a li"]


def test_a_message_that_is_cut_short_or_written_into_is_never_read():
    data = wire.dumps(np.arange(4), repr)
    for end in range(len(data)):
        with pytest.raises((EOFError, wire.Malformed)):
            read(data[:end])
    with pytest.raises(wire.Malformed):
        read(data[:-20] + b"a print" + data[-20:])


@pytest.mark.parametrize(
    "tree", [b'["array","|O",[1]]', b'["array","<f8",[2]]', b'["array","<f8",[-1]]', b"[]"]
)
def test_a_malformed_value_is_refused(tree):
    with pytest.raises(wire.Malformed):
        read(b"%b%d 8\n%b%b%b" % (wire.MARK, len(tree), tree, bytes(8), wire.MARK))


def test_only_the_name_of_a_runtime_after_the_last_at_sign_chooses_it():
    runtimes = {"old": Runtime(("python",))}
    listed = Config(envs={"me@old": "a:b", "pass@1": "a:b", "Lift": "a:b@old"}, runtimes=runtimes)
    assert [listed.runtime_of(listed.served(name)) for name in listed.envs] == [None, None, "old"]
    assert listed.served("Lift@old") == "Lift"
    config = Config(runtimes=runtimes)
    assert [config.runtime_of(config.served(name)) for name in ("gem:pass@1", "old", "a@b@old")] == [
        None,
        None,
        "old",
    ]
    with pytest.raises(UnknownEnv, match=r"no runtime 'olde'\. Did you mean old"):
        config.served("A-v0@olde")
