"""Takes docs/operating/monitoring.png. Needs playwright, and Debian's chromium and fonts-inter."""

import contextlib
import os
import shutil
import signal
import socket
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright

import farm
import farm_client
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection

PICTURE = Path(__file__).parents[1] / "docs/operating/monitoring.png"
WORK = {"ALE/Breakout-v5": 4, "CartPole-v1": 64, "MiniGrid-DoorKey-8x8-v0": 8, "Taxi-v4": 16}


def train(address: str, env: str, count: int, delay: float, done: threading.Event) -> None:
    done.wait(delay)
    with farm_client.make_vec(env, count, address, envs_per_worker=count, on_crash="replay") as envs:
        envs.reset(seed=0)
        while not done.wait(0.01):  # the learner's share of the time
            envs.step(envs.action_space.sample())


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        local, done = stack.enter_context(farm.local(workers=8, http=port)), threading.Event()
        for number, (env, count) in enumerate(WORK.items()):
            trainer = threading.Thread(target=train, args=(local.address, env, count, 4 * number, done))
            trainer.start()
            stack.callback(trainer.join)
        stack.callback(done.set)

        done.wait(28)
        address = parse(local.address)
        workers = Connection(address).call("status")["workers"]
        os.kill(next(one["pid"] for one in workers if one["env"] == "CartPole-v1"), signal.SIGSEGV)
        done.wait(6)

        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
        )
        page = browser.new_page(viewport={"width": 1240, "height": 700}, device_scale_factor=1.5)
        page.goto(f"http://127.0.0.1:{port}/#token={address.token}")
        for env in WORK:
            page.locator("#workers tr", has_text=env).get_by_role("button").click()
            page.locator("#frames figure", has_text=env).locator("img").wait_for()
        page.mouse.move(0, 0)
        page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
        done.wait(3)
        page.screenshot(path=PICTURE, full_page=True)


if __name__ == "__main__":
    main()
