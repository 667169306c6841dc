"""What happens to a trainer while it works.

Each fault is a generator, which strikes and yields whether it has. The rest of it puts things right.
It notes in `faults`, a `striking.Faults`, what the manual allows after it.
"""

import contextlib
import errno
import functools
import signal
import time

import psutil

import farm_client
from programs.language import Vocabulary
from programs.sites import GRACE

fault = FAULTS = Vocabulary(after=(0, 0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30))
LONG = GRACE + 1.5
PAUSES = (0.2, 0.2, 1, LONG)


def occupies(part):
    """Such a fault misses while another has that part of the site out of order."""

    def decorate(function):
        @functools.wraps(function)
        def alone(faults, site, **arguments):
            if not site.locks[part].acquire(blocking=False):
                yield False
                return
            try:
                yield from function(faults, site, **arguments)
            finally:
                site.locks[part].release()

        return alone

    return decorate


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just been recycled, or closed
            process.send_signal(number)
    return bool(processes)


def _pause(processes, seconds):
    yield _signal(processes, signal.SIGSTOP)
    time.sleep(seconds)
    _signal(processes, signal.SIGCONT)


def _cut(faults, site):
    faults.allowances.add("unheard releases")
    site.link.cut()


@contextlib.contextmanager
def _daemon_away(faults):
    """A client of a fleet that needs the daemon meanwhile soon takes the whole box for lost."""
    faults.allowances.add("unheard releases")
    faults.deaths += [None] * (len(faults.sites) > 1)
    yield
    faults.deaths += [None] * (len(faults.sites) > 1)


def _one(items, which):
    return [items[which % len(items)]] if items else []


def _end_worker(faults, workers, which, number):
    victims = _one(workers, which)
    faults.deaths += [worker.lease for worker in victims]
    return _signal([worker.process for worker in victims], number)


@fault(18, which=(0, 1, 2))
def kill(faults, site, which):
    yield _end_worker(faults, site.workers(), which, signal.SIGKILL)


@fault(40, when=lambda setting: setting.env in ("helped", "guest"), which=(0, 1, 2))
def kill_helper(faults, site, which):
    """With its descendants. A guest would outlive its launcher by a moment, and perhaps by a whole step."""
    helpers = []
    for worker in _one(site.workers(), which):
        faults.deaths.append(worker.lease)
        with contextlib.suppress(psutil.NoSuchProcess):
            helpers = worker.process.children(recursive=True)
    yield _signal(helpers, signal.SIGKILL)


@fault(14, which=(0, 1, 2))
@occupies("replies")
def kill_unheard(faults, site, which):
    """A worker goes on for a moment, and its replies die with it, as large ones do on a slow link."""
    site.link.replies_pass.clear()
    yield True
    time.sleep(0.1)
    _end_worker(faults, site.workers(), which, signal.SIGKILL)
    _cut(faults, site)
    site.link.replies_pass.set()


@fault(2, which=(0, 1, 2))
def freeze(faults, site, which):
    """Not one that has yet to build its envs, which may take minutes. A reused one has old steps."""
    built = [worker for worker in site.workers() if worker.steps and not site.is_reused(worker)]
    yield _end_worker(faults, built, which, signal.SIGSTOP)


@fault(3, when=lambda setting: setting.copyable, which=(0, 1, 2))
def kill_snapshot(faults, site, which):
    victims = _one(site.box.processes("snapshots"), which)
    faults.allowances |= {"lost snapshots", "lost bases"} if victims else set()
    yield _signal(victims, signal.SIGKILL)


@fault(2, when=lambda setting: setting.copyable, seconds=PAUSES)
def pause_snapshots(faults, site, seconds):
    yield from _pause(site.box.processes("snapshots"), seconds)


@fault(2)
def kill_template(faults, site):
    yield _signal(site.box.processes("template"), signal.SIGKILL)


@fault(1, seconds=PAUSES)
def pause_template(faults, site, seconds):
    yield from _pause(site.box.processes("template"), seconds)


@fault(16)
def cut(faults, site):
    _cut(faults, site)
    yield True


@fault(2)
@occupies("link")
def outage(faults, site):
    """For longer than the grace time, so the farm frees the workers, and snapshots that have no `keep`."""
    faults.allowances.add("lost snapshots")
    faults.deaths.append(None)
    site.link.refuses = True
    _cut(faults, site)
    yield True
    time.sleep(LONG)
    faults.deaths.append(None)
    site.link.refuses = False


@fault(8, delay=(0.005, 0.03))
@occupies("link")
def slow_link(faults, site, delay):
    """It also passes messages on in pieces."""
    site.link.delay, site.link.largest_part, usual = delay, 4096, site.link.largest_part
    yield True
    faults.over.wait(1.5)
    site.link.delay, site.link.largest_part = 0, usual


@fault(20, microseconds=(1, 30, 100, 300, 1000))
def ctrl_c(faults, site, microseconds):
    """It is counted if it lands, which is in the next call that the trainer can go on from."""
    faults.allowances.add("unheard releases")
    faults.keyboard.press(microseconds / 1e6)
    yield None


@fault(5, seconds=(0, 0.5))
@occupies("daemon")
def restart_daemon(faults, site, seconds):
    with _daemon_away(faults):
        site.box.kill()
        yield True
        time.sleep(seconds)
        site.restart()


@fault(3, seconds=PAUSES)
@occupies("daemon")
def pause_daemon(faults, site, seconds):
    with _daemon_away(faults):
        yield from _pause([psutil.Process(site.box.daemon.pid)], seconds)


@fault(2, when=lambda setting: setting.movable)
@occupies("daemon")
def renew(faults, site):
    site.box.call("renew")
    yield True


@fault(1, when=lambda setting: setting.movable)
@occupies("daemon")
def drain(faults, site):
    faults.allowances.add("refusals")
    site.box.call("drain")
    yield True
    faults.over.wait(1)
    with _daemon_away(faults):
        site.box.daemon.send_signal(signal.SIGHUP)  # a restart ends the drain
        site.box.daemon.wait(30)
        site.restart()


@fault(3, seconds=(0.2, 1))
@occupies("disk")
def fill_disk(faults, site, seconds):
    if not site.small_disk:
        yield False
        return
    faults.allowances |= {"refusals", "lost bases"} if faults.setting.journal else {"refusals"}
    with open(site.state / "ballast", "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 16))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield True
    time.sleep(seconds)
    (site.state / "ballast").unlink()


@fault(3)
def rival(faults, site):
    """Another client with the same token, which takes any worker that its quota leaves free."""
    yield True
    with (
        contextlib.suppress(farm_client.FarmError),  # the other faults strike it too
        farm_client.make(
            "CartPole-v1", site.address(faults.setting.most_workers), acquire_timeout=1, call_timeout=2
        ) as env,
    ):
        env.reset()
        time.sleep(0.2)
