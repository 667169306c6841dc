"""Tests that need a network of their own. It has no route out, and it ends with the test."""

import functools
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, clean_environment

_INSIDE = "TEST_IS_ISOLATED"
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_UNSHARE += ["--map-root-user"] * (os.getuid() != 0)
# The shell stays, as the first process, to reap orphans. /run is where `ip netns` keeps its names.
_SETUP = 'ip link set lo up && mount -t tmpfs tmpfs /run && "$@"; exit $?'


def isolated(test):
    """Runs the test anew, in a pytest inside network, mount and process namespaces."""
    if os.environ.get(_INSIDE):
        return test

    @functools.wraps(test)
    def outside(request, tmp_path):
        if not all(map(shutil.which, ("unshare", "ip"))):
            pytest.skip("needs `unshare` and `ip`")
        if subprocess.run([*_UNSHARE, "ip", "link"], capture_output=True).returncode:
            pytest.skip("needs the right to make namespaces")
        run = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/in"]
        inside = subprocess.run(
            [*_UNSHARE, "sh", "-c", _SETUP, "sh", *run, f"{request.path}::{test.__name__}"],
            env={name: text for name, text in clean_environment().items() if not name.startswith("PYTEST_")}
            | {_INSIDE: "1"},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if inside.returncode or "1 passed" not in inside.stdout:
            pytest.fail(inside.stdout, pytrace=False)

    outside.__signature__ = inspect.signature(outside, follow_wrapped=False)
    return outside


def ip(command):
    assert os.environ.get(_INSIDE), "only for isolated tests"
    subprocess.run(["ip", *command.split()], check=True)


class Host:
    """A network namespace, with a cable to the test's own."""

    def __init__(self, number):
        self.name = f"host{number}"
        self.ip, self._client = f"10.77.{number}.2", f"10.77.{number}.1"
        self.prefix = ["ip", "netns", "exec", self.name]
        ip(f"netns add {self.name}")
        ip(f"link add {self.name} type veth peer name eth0 netns {self.name}")
        ip(f"address add {self._client}/24 dev {self.name}")
        ip(f"link set {self.name} up")
        ip(f"-n {self.name} address add {self.ip}/24 dev eth0")
        ip(f"-n {self.name} link set eth0 up")
        ip(f"-n {self.name} link set lo up")

    def cut_off(self):
        """Nothing comes back from it any more, not even a refusal."""
        ip(f"-n {self.name} route add blackhole {self._client}/32")

    def reconnect(self):
        ip(f"-n {self.name} route delete blackhole {self._client}/32")


def private_hosts_file(folder):
    """A file that takes the place of /etc/hosts, and is all that names are looked up in."""
    assert os.environ.get(_INSIDE), "only for isolated tests"
    for name, text in {"hosts": "", "nsswitch.conf": "hosts: files\n"}.items():
        Path(folder, name).write_text(text)
        subprocess.run(["mount", "--bind", Path(folder, name), f"/etc/{name}"], check=True)
    return Path(folder, "hosts")
