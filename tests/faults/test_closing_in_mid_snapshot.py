"""An env is closed while its worker takes an automatic snapshot, as when a `fork` is cancelled."""

import os
import time

import pytest

import farm_client
from harness import wait_until
from sims import Walk


class SlowToFork(Walk):
    def __init__(self, mark):
        super().__init__()
        os.register_at_fork(before=lambda: (open(mark, "w").close(), time.sleep(0.5)))


@pytest.mark.slow
def test_the_snapshot_ends_with_its_lease(serve, tmp_path):
    box, mark = serve("--allow-code"), tmp_path / "forking"
    with farm_client.make(
        SlowToFork, box.address, on_crash="replay", journal_bytes=1000, mark=str(mark)
    ) as env:
        env.reset(seed=0)
        mark.unlink(missing_ok=True)
        env.step_async(0)
        wait_until(mark.exists)
    wait_until(lambda: not [*(box.state / "snapshots").glob("r*")], 20, "the snapshot to end")
