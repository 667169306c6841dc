"""A farm as the holder of a named token reaches it."""

import json

from click.testing import CliRunner

from farm.cli import main
from farm_client.protocol import VERSION
from harness import Box


def farm_token(state, *arguments):
    return CliRunner().invoke(main, ["token", *map(str, arguments), "--state-dir", str(state)])


class Team:
    """Adds a token. With no name it stands for the farm's own."""

    call, status, held, pid_of, proxy = Box.call, Box.status, Box.held, Box.pid_of, Box.proxy
    kill_worker = Box.kill_worker

    def __init__(self, box, name=None, *flags):
        self.box, self.name, self.host, self.port, self.token = box, name, "127.0.0.1", box.port, box.token
        if name:
            result = farm_token(box.state, "add", name, *flags)
            assert result.exit_code == 0, result.output
            self.token = result.stdout.strip()
        self.address = f"farm://{self.token}@{self.host}:{self.port}"

    def remove(self):
        result = farm_token(self.box.state, "remove", self.name)
        assert result.exit_code == 0, result.output
        return result.stdout

    def lease(self, key, count=1, timeout=20, **more):
        request = {"env": "Plain-v0", "holder": f"{self.name}:1", "protocol": VERSION}
        return self.call("lease", key=key, count=count, timeout=timeout, **request, **more)

    def get(self, path):
        return self.box.get(path, self.token)

    def page_status(self):
        return json.loads(self.get("/status")[1])

    def use(self):
        (own,) = self.status()["tokens"]
        return own["workers"], own["snapshots"], own["waiting"]
