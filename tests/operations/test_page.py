"""The page, in headless Chromium."""

import re
import shutil

import pytest

import farm_client
from harness import TOKEN, Box, wait_until
from watched import MARKED_UP_NAME, MARKUP

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium")
    with playwright.sync_playwright() as driver:
        # Chromium would otherwise look up its maker's hosts.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    env = f"{MARKED_UP_NAME}=watched:Meddler"
    box = Box(tmp_path_factory.mktemp("page"), "--http", 0, "--workers", 4, "--env", env)
    yield box
    box.stop()


def url_of(box):
    return re.search(r"http://\S+", box.banner)[0]


def test_the_page_shows_workers_throughput_and_a_frame_and_loads_nothing_else(page, box):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{url_of(box)}#token={TOKEN}")
    with farm_client.make(None, box.address) as env:
        env.reset()
        row = page.locator("#workers tr", has_text=env.lease_id[:8])
        expect(row.locator(".state")).to_have_text("held")
        expect(page.locator("#capacity")).to_contain_text("1 of 4 workers held")
        rates = page.locator("#rate"), row.locator(".rate")
        wait_until(
            lambda: env.step_many([0] * 50) and all(re.match("[1-9]", one.inner_text()) for one in rates)
        )
        assert page.evaluate("document.querySelector('#line').getBBox().height") > 10
        assert not any("frames" in url for url in requested)

        def expect_red(value):
            script = """image => {
                if (!image.naturalWidth) return null;
                const canvas = new OffscreenCanvas(1, 1).getContext("2d");
                canvas.drawImage(image, 0, 0);
                return [...canvas.getImageData(0, 0, 1, 1).data];
            }"""
            wait_until(lambda: page.locator("#frames img").evaluate(script) == [value, 20, 30, 255])

        env.reset()
        row.get_by_role("button", name="Look").click()
        expect_red(0)
        page.get_by_label("Follow").check()
        for steps in (1, 2):
            env.step(0)
            expect_red(steps)
    assert page.url == url_of(box)
    assert all(url.removeprefix("blob:").startswith(url_of(box)) and TOKEN not in url for url in requested)


def test_names_and_errors_are_shown_as_text(page, box):
    page.goto(f"{url_of(box)}#token={TOKEN}")
    with farm_client.make(None, box.address, fault="raises") as env:
        env.reset()
        row = page.locator("#workers tr", has_text=env.lease_id[:8])
        expect(row).to_contain_text(MARKED_UP_NAME)
        row.get_by_role("button", name="Look").click()
        expect(page.locator(".why")).to_contain_text("RuntimeError: <img src=x onerror=")
        with pytest.raises(farm_client.EnvCrashed):
            env.call("die", MARKUP)
    page.locator("#crashes summary", has_text="exited with code 3").click()
    expect(page.locator("#crashes pre")).to_be_visible()
    expect(page.locator("#crashes pre")).to_contain_text("<img src=x onerror=")
    assert page.locator("img").count() == 1  # the frame's own


def test_the_page_asks_for_the_token_and_outlasts_the_daemon(page, serve):
    box = serve("--http", 0)
    url = url_of(box)
    page.goto(url)
    for text, then in (("wrong", "refused that token"), (box.address, "No worker")):
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("Token").fill(text)
        page.keyboard.press("Enter")
        expect(page.get_by_text(then)).to_be_visible()
    page.reload()
    expect(page.locator("#health")).to_contain_text("up")
    box.kill()
    expect(page.locator("#health")).to_contain_text("no answer")
    box.flags = ["--http", url.split(":")[2].strip("/")]
    box.start()
    expect(page.locator("#health")).to_contain_text("up")
    assert page.url == url
