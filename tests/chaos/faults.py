"""The faults. Each is a context manager: it strikes on entering, and is put right on leaving."""

import contextlib
import errno
import os
import signal
import subprocess
import threading
import time

import psutil

import farm_client
from farm.worker.process import status_block
from harness import Box, Relay

GRACE = 1
LONG = 4.0  # seconds; a farm waits for a holder's stream for the grace time, and for 3 s at least


class Site:
    """A farm behind a relay, with its state directory on a small file system of its own."""

    def __init__(self, folder, *flags):
        self.state = folder / "state"
        self.state.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", self.state], check=True)
        self.box = Box(folder, "--grace", GRACE, "--allow-code", *flags)
        self.relay = Relay(self.box.address)
        self.daemon_lock, self.link_lock, self.disk_lock = (threading.Lock() for _ in range(3))

    def workers(self):
        """Those that have a stream. From their status blocks, since the daemon may be down."""
        found = []
        for process in self.box.processes():
            with contextlib.suppress(psutil.Error, OSError):
                folder = next(word for word in process.info["cmdline"] if word.startswith(str(self.state)))
                with open(os.path.join(folder, "status"), "rb") as file:
                    status = memoryview(file.read()).cast("d")
                if status and status[status_block.ATTACHED] and status[status_block.PID] == process.pid:
                    found.append(process)
        return found

    def restart(self):
        """A daemon with nothing to adopt refuses a full disk, so this tries as a service manager would."""
        for _ in range(100):
            with contextlib.suppress(AssertionError):
                return self.box.start()
            time.sleep(0.2)
        raise AssertionError(f"the daemon does not start:\n{self.box.log[-2000:]}")

    def close(self):
        self.relay.__exit__()
        self.box.stop()  # fails if a keeper, a worker, a snapshot or the template is left
        subprocess.run(["umount", "--lazy", self.state], check=True)


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just been recycled, or closed
            process.send_signal(number)
    return bool(processes)


def _one_of(processes, random):
    return random.sample(processes, min(len(processes), 1))


def _pause(processes, random):
    yield _signal(processes, signal.SIGSTOP)
    time.sleep(random.choice([0.3, 1, LONG]))
    _signal(processes, signal.SIGCONT)


def kill_worker(site, random):
    yield _signal(_one_of(site.workers(), random), signal.SIGKILL)


def freeze_worker(site, random):
    yield _signal(_one_of(site.workers(), random), signal.SIGSTOP)


def kill_template(site, random):
    yield _signal(site.box.processes("template"), signal.SIGKILL)


def pause_template(site, random):
    return _pause(site.box.processes("template"), random)


def kill_snapshot(site, random):
    yield _signal(_one_of(site.box.processes("snapshots"), random), signal.SIGKILL)


def pause_snapshots(site, random):
    return _pause(site.box.processes("snapshots"), random)


def cut_connections(site, random):
    site.relay.cut()
    yield True


def cut_for_longer_than_the_grace_time(site, random):
    with site.link_lock:
        site.relay.refuses = True
        site.relay.cut()
        yield True
        time.sleep(LONG)
        site.relay.refuses = False


def kill_daemon(site, random):
    with site.daemon_lock:
        site.box.kill()
        yield True
        time.sleep(random.choice([0, 0, 0.5]))
        site.restart()


def pause_daemon(site, random):
    with site.daemon_lock:
        site.box.daemon.send_signal(signal.SIGSTOP)
        yield True
        time.sleep(random.choice([0.3, 1, LONG]))
        site.box.daemon.send_signal(signal.SIGCONT)


def fill_state_directory(site, random):
    with site.disk_lock:
        with open(site.state / "ballast", "wb", buffering=0) as file:
            try:
                for _ in range(3000):
                    file.write(bytes(4096))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            else:
                raise AssertionError("the state directory does not fill up")
        yield True
        time.sleep(random.uniform(0.2, 1.5))
        (site.state / "ballast").unlink()


def rival_client(site, random):
    """It waits for room, which it gets only if the farm has some to spare."""
    yield True
    with (
        contextlib.suppress(farm_client.FarmError),  # the other faults strike it too
        farm_client.make("CartPole-v1", site.box.address, acquire_timeout=1, call_timeout=2) as env,
    ):
        env.reset()
        time.sleep(0.2)


def renew(site, random):
    with site.daemon_lock:
        site.box.call("renew")
    yield True


def drain(site, random):
    with site.daemon_lock:
        site.box.call("drain")
    yield True
    time.sleep(1.5)
    with site.daemon_lock:  # a restart ends the drain
        site.box.daemon.send_signal(signal.SIGHUP)
        site.box.daemon.wait(30)
        site.restart()


WEIGHTS = {
    kill_worker: 24, cut_connections: 24, kill_daemon: 10, fill_state_directory: 6, rival_client: 7,
    pause_daemon: 5, cut_for_longer_than_the_grace_time: 4, freeze_worker: 3, renew: 2, drain: 2,
    kill_template: 6, pause_template: 2, kill_snapshot: 8, pause_snapshots: 3,
}  # fmt: skip
DEADLY = (kill_worker, freeze_worker, kill_snapshot)
ON_SNAPSHOTS = (kill_snapshot, pause_snapshots)
MOVING = (renew, drain)
