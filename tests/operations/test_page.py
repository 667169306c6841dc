"""The page, in headless Chromium."""

import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

import farm_client
import statuses
from harness import TOKEN, wait_until
from teams import Team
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
    page, errors = browser.new_page(ignore_https_errors=True), []  # a farm signs its own
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def box(serve_module):
    env = f"{MARKED_UP_NAME}=watched:Meddler"
    return serve_module("--http", 0, "--workers", 4, "--env", env)


@pytest.fixture(scope="module")
def tls_box(serve_module):
    flags = "--tls", "--http", 0, "--workers", 4, "--import", "watched"
    return serve_module(*flags)


def url_of(box):
    url = re.search(r"http://\S+", box.banner)[0]
    return url.replace("http:", "https:") if "--tls" in box.flags else url


def visit(page, box, change=None):
    """The page is given `change(status)` in place of each status."""
    page.goto("about:blank")
    page.unroute_all(behavior="ignoreErrors")
    if change:
        page.route("**/status", lambda route: route.fulfill(json=change(route.fetch().json())))
    page.goto(f"{url_of(box)}#token={TOKEN}")
    expect(page.locator("main")).to_be_visible()


def row_of(page, box, lease):
    """Once the page shows the lease's worker as held."""
    (name,) = [worker["name"] for worker in box.held() if lease.startswith(worker["lease"])]
    row = page.locator("#workers tr", has_text=name).filter(has_text=lease[:8])
    expect(row.get_by_role("button")).to_be_visible()
    return row


def expect_red(page, value):
    script = """image => {
        if (!image.naturalWidth || image.hidden) return null;
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return [...canvas.getImageData(0, 0, 1, 1).data];
    }"""
    wait_until(lambda: page.locator("#frames img").evaluate(script) == [value, 20, 30, 255])


def await_statuses(page, count):
    for _ in range(count):
        page.wait_for_event("response", lambda response: response.url.endswith("/status"))


def crash(page, box, how):
    """Returns its entry in the list."""
    with farm_client.make("Tinted-v0", box.address, call_timeout=1 if how == "hangs" else 30) as env:
        (worker,) = [one for one in box.held() if env.lease_id.startswith(one["lease"])]
        with pytest.raises(farm_client.EnvTimeout if how == "hangs" else farm_client.EnvCrashed):
            env.call("rant", how)
    return page.locator("#crashes details", has_text=worker["name"])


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

        env.reset()
        row.get_by_role("button", name="Look").click()
        expect_red(page, 0)
        page.get_by_label("Follow").check()
        for steps in (1, 2):
            env.step(0)
            expect_red(page, steps)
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


def test_a_workers_env_is_shown_with_its_runtime(page, serve):
    box = serve("--http", 0, "--runtime", f"other={sys.executable}", "--env", "Arm=guest_sims:Arm@other")
    visit(page, box)
    with farm_client.make("Arm", box.address) as env:
        expect(row_of(page, box, env.lease_id).locator(".env")).to_have_text("Arm@other")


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


def test_the_form_takes_whatever_the_farm_printed_and_explains_the_rest(page, serve):
    token = "a+b%zz@c#d/é-0123456789"
    box = serve("--http", 0, token=token)
    url, quoted = url_of(box), quote(token, safe="")

    def paste(text):
        page.get_by_label("Token", exact=True).fill(text)
        page.keyboard.press("Enter")

    page.goto(url)
    for text, message in (
        ("farm://100%@box:1", "refused that token"),
        (url, "holds no token"),
        (f"{url}#token=%E9%", "refused that token"),
        ("farm://a%0Ab@box", "cannot be sent"),
        ("farm://box:1", "holds no token"),
    ):
        paste(text)
        expect(page.get_by_role("alert")).to_contain_text(message)
    links = f"{url}#token={quoted}", f"Watch it at {url}#token={quoted} ", f"Serving at farm://{quoted}@box:1"
    for text in (token, f"farm://{token}@box", *links):
        paste(text)
        expect(page.locator("main")).to_be_focused()
        page.get_by_role("button", name="Sign out").click()


def test_stale_numbers_look_stale_in_the_title_and_wherever_one_has_scrolled(page, serve):
    box = serve("--http", 0)
    page.set_viewport_size({"width": 390, "height": 300})
    visit(page, box)
    page.get_by_text("None so far").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 200
    for fault in (signal.SIGSTOP, signal.SIGKILL):
        expect(page).to_have_title(re.compile("^0 steps/s"))
        expect(page.locator("#stale")).to_be_hidden()
        box.daemon.send_signal(fault)
        expect(page).to_have_title(re.compile("^No answer"), timeout=10_000)  # a request is given 20 s
        expect(page.get_by_text("These numbers are from")).to_be_in_viewport(ratio=1)
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        box.daemon.send_signal(signal.SIGCONT)
    box.daemon.wait()


def test_a_hidden_tab_has_no_rate_in_its_title(page, box):
    visit(page, box)
    # Headless Chromium hides no tab.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page).to_have_title(f"127.0.0.1:{box.port}")


@pytest.mark.parametrize("width", [390, 768, 1120])
def test_everything_fits_a_narrow_screen(width, page, tls_box):
    def lengthen(status):
        names = {"env": "my_lab.envs:Warehouse/PickAndPlace-v12", "holder": "gpu-node-17.example.org:412345"}
        status = statuses.shared(statuses.enlarged(status) if large else status)
        crashes = [one | {"env": names["env"]} for one in status["crashes"]]
        return status | {"workers": [one | names for one in status["workers"]], "crashes": crashes}

    outside = """() => [...document.querySelectorAll("main *, header *")].filter(
        (one) => one.getBoundingClientRect().right > (one.closest(".card") ?? document.body)
            .getBoundingClientRect().right + 1).map((one) => one.outerHTML.slice(0, 80))"""
    page.set_viewport_size({"width": width, "height": 800})
    entry = crash(page, tls_box, "segfaults")
    with farm_client.make("Tinted-v0", tls_box.address) as env:
        env.reset(seed=7)
        for large in (False, True):  # noqa: B007
            visit(page, tls_box, lengthen)
            page.get_by_role("button", name="Look").first.click()
            entry.locator("summary").click()
            expect(entry.locator("pre")).to_contain_text("Fatal Python error")
            expect(page.locator("#workers .rate").first).to_be_visible()
            assert page.evaluate(outside) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            for part in (".env", ".cause"):
                assert entry.locator(part).bounding_box()["height"] < 45  # two lines


def test_a_card_follows_its_lease_to_the_next_worker_and_rests_when_it_ends(page, tls_box):
    visit(page, tls_box)
    with farm_client.make("Tinted-v0", tls_box.address, on_crash="replay") as env:
        env.reset(seed=7)
        row_of(page, tls_box, env.lease_id).get_by_role("button").click()
        page.get_by_label("Follow").check()
        expect_red(page, 7)
        tls_box.kill_worker(env)
        expect(page.locator(".why")).to_contain_text("waits for a new worker")
        expect(page.locator("#frames img")).to_be_hidden()
        env.step(0)
        expect_red(page, 8)
        expect(page.locator("#frames .name")).to_have_text(tls_box.held()[0]["name"])
    expect(page.locator("#frames .name")).to_have_text("no worker")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await_statuses(page, 3)
    assert not any("frames" in url for url in requested)


def test_another_number_hides_the_old_picture_and_a_bad_one_gets_the_range(page, tls_box, tmp_path):
    visit(page, tls_box)
    hold, number, why = tmp_path / "hold", page.get_by_role("spinbutton"), page.locator(".why")
    with farm_client.make_vec("Tinted-v0", 3, tls_box.address, envs_per_worker=3, hold=str(hold)) as envs:
        envs.reset(seed=10)
        row_of(page, tls_box, tls_box.held()[0]["lease"]).get_by_role("button").click()
        expect_red(page, 10)
        hold.touch()
        number.fill("2")
        expect(why).to_have_text("Drawing…")
        expect(page.locator("#frames img")).to_be_hidden()
        number.fill("1")  # while the other is still being drawn
        hold.unlink()
        expect_red(page, 11)
        for text in ("-1", "3", "1.5", ""):
            number.fill(text)
            expect(why).to_have_text("Choose an env from 0 to 2.")
            expect(page.locator("#frames img")).to_be_hidden()
            number.fill("2")
            expect_red(page, 12)


@pytest.mark.parametrize(
    ("how", "words"),
    [("segfaults", "Fatal Python error"), ("hangs", "most recent call first"), ("exits", "loading 100%")],
)
def test_a_crash_opens_at_its_stack_or_its_end_without_escape_codes(how, words, page, tls_box):
    visit(page, tls_box)
    entry = crash(page, tls_box, how)
    entry.locator("summary").click()
    output = entry.locator("pre")
    expect(output).to_contain_text(words)
    assert "\nINFO line 298\nINFO line 299\nloading 100%\n" in output.text_content()
    in_sight = """(box, words) => {
        const text = [...box.children].find((part) => part.textContent.includes(words)).firstChild;
        const range = new Range(), at = text.data.indexOf(words);
        range.setStart(text, at), range.setEnd(text, at + words.length);
        const [inner, outer] = [range, box].map((one) => one.getBoundingClientRect());
        return inner.top >= outer.top && inner.bottom <= outer.bottom;
    }"""
    assert output.evaluate(in_sight, words)


def test_a_stack_too_deep_to_be_kept_whole_opens_at_its_newest_call(page, tls_box):
    visit(page, tls_box)
    entry = crash(page, tls_box, "recurses")
    entry.locator("summary").click()
    expect(entry.locator(".stack")).to_contain_text("in descend")
    assert entry.locator(".stack").bounding_box()["y"] >= entry.locator("pre").bounding_box()["y"]


def test_the_page_shows_the_farms_own_rates_however_slow(page, box):
    def slow(status):
        figures = {"steps_per_second": 0.2, "step_time": 0.02, "total_memory": 840 << 20}
        return status | figures | {"workers": [one | figures for one in status["workers"]]}

    with farm_client.make(None, box.address) as env:
        visit(page, box, slow)
        cells = row_of(page, box, env.lease_id).locator(".rate, .step, .memory")
        expect(cells).to_have_text(["0.2", "20 ms", "840 MiB"])
        expect(page.locator("#rate")).to_have_text("0.2")


def test_the_keyboard_alone_opens_and_closes_a_card_and_keeps_its_place(page, tls_box):
    visit(page, tls_box)
    with farm_client.make_vec("Tinted-v0", 2, tls_box.address, envs_per_worker=1) as envs:
        envs.reset(seed=0)
        held = tls_box.held()
        for worker in held:
            row_of(page, tls_box, worker["lease"])
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name="Sign out")).to_be_focused()
        for worker, keys in zip(held, (["Escape"], ["Tab", "Tab", "Enter"]), strict=True):
            button = page.get_by_role("button", name=f"Look at Tinted-v0 on {worker['name']}")
            page.keyboard.press("Tab")
            expect(button).to_be_focused()
            page.keyboard.press("Enter")
            expect(page.get_by_role("figure", name=f"Tinted-v0, lease {worker['lease']}")).to_be_focused()
            for key in keys:
                page.keyboard.press(key)
            expect(page.get_by_role("figure")).to_have_count(0)
            expect(button).to_be_focused()
    expect(page.get_by_role("region", name="Workers")).to_be_focused()  # its button has gone


def test_a_thousand_workers_are_summed_up_and_any_can_be_found(page, box):
    with farm_client.make(None, box.address):
        visit(page, box, statuses.enlarged)
        names, find = page.locator("#workers .name"), page.get_by_label("Find workers")
        expect(names).to_have_text(["w00000700", *(f"w{number:08d}" for number in range(19))])
        for group in ("Sudoku-v0 750", "Wordle-v0 250", "gpu:1 10", "95 others 950", "held 999", "busy 1"):
            expect(page.get_by_role("button", name=group)).to_be_visible()
        page.get_by_role("button", name="Show more").click()
        expect(page.locator("#listed")).to_contain_text("Showing 60 of 1,000 workers.")
        page.get_by_label("Order").select_option("Most memory first")
        expect(names.first).to_have_text("w00000999")
        find.fill("sudoku A0000613")
        expect(names).to_have_text(["w00000613"])
        find.fill("nothing")
        expect(page.get_by_text("No worker matches.")).to_be_visible()
        find.fill("")
        for listed in ("10 of 10 workers, out of 1,000", "20 of 1,000"):  # not gpu:10 and the like
            page.get_by_role("button", name="gpu:1 10").click()
            expect(page.locator("#listed")).to_contain_text(listed)


def test_snapshots_and_named_tokens_are_shown_where_a_farm_has_them(page, box):
    with farm_client.make(None, box.address) as env:
        visit(page, box, statuses.shared)
        forking = f"2 of 9 snapshots · 5 more for replays · workers start by {box.status()['start_method']}"
        expect(page.locator("#forking")).to_have_text(forking)
        uses = [
            re.compile("The farm's own.*0 workers"),
            re.compile("vision.*3 of 4 used.*1 worker · 2 snapshots · 3 waiting"),
        ]
        expect(page.locator("#tokens li")).to_have_text(uses)
        expect(row_of(page, box, env.lease_id).get_by_role("cell", name="vision", exact=True)).to_be_visible()
        visit(page, box, statuses.unshared)
        row_of(page, box, env.lease_id)
        assert "token" not in page.locator("main").inner_text().lower()
        expect(page.locator("#health")).to_contain_text("up")


def test_a_crash_from_before_the_daemon_started_is_shown_with_its_output(page, tls_box):
    def restarted(status):
        started = status["started"] + status["uptime"] + 600
        return status | {"started": started, "uptime": 1, "deaths": 0, "timeouts": 0}

    entry = crash(page, tls_box, "exits")
    visit(page, tls_box, restarted)
    entry.get_by_text("10 min ago, before the restart").click()
    expect(page.locator("#capacity dl div", has_text="crashes")).to_have_text(re.compile(r"since start\s*0"))
    expect(entry.locator("pre")).to_contain_text("line 299")
    name = entry.locator(".name").inner_text()
    expect(entry.locator(".more")).to_contain_text(f"only the end is shown. farm logs {name} prints")
    assert "line 0" not in entry.inner_text() and "line 0" in tls_box.call("logs", worker=name)


def test_a_token_sees_its_quota_used_by_snapshots_and_a_farm_that_others_have_filled(page, serve):
    box = serve("--tls", "--http", 0, "--workers", 3, "--import", "watched")
    vision = Team(box, "vision", "--max-workers", 2)
    page.goto(f"{url_of(box)}#token={vision.token}")
    expect(page.locator("#room")).to_have_text("Room for 2 more")
    with farm_client.make("Plain-v0", box.address.replace(TOKEN, vision.token)) as env:
        env.reset()
        with env.snapshot():
            expect(page.locator("#tokens .held")).to_have_text("2 of 2 used")
            expect(page.locator("#tokens .bar")).to_have_class("bar full")
            expect(page.locator("#room")).to_have_text("No room: this token is at its quota")
    with farm_client.make_vec("Plain-v0", 3, box.address, envs_per_worker=1):
        expect(page.locator("#room")).to_have_text("No room: others hold or await the rest")
        expect(page.locator("#capacity")).to_contain_text("0 of 3 workers held by this token")
        expect(page.locator("#plots [data-state=unavailable]")).to_have_count(3)


@pytest.mark.parametrize("how", ["removed", "signs out", "opens another link"])
def test_the_next_token_in_a_tab_finds_nothing_of_the_last(how, page, tls_box):
    first, second = (Team(tls_box, f"{name}-{how.split()[0]}") for name in ("first", "second"))
    page.goto(f"{url_of(tls_box)}#token={first.token}")
    with farm_client.make("Tinted-v0", tls_box.address.replace(TOKEN, first.token)) as env:
        env.reset(seed=7)
        row_of(page, tls_box, env.lease_id).get_by_role("button").click()
        expect_red(page, 7)
    expect(page.locator("#viewer")).to_have_text(first.name)
    if how == "opens another link":
        page.evaluate("token => { location.hash = `token=${token}` }", second.token)
    else:
        first.remove() if how == "removed" else page.get_by_role("button", name="Sign out").click()
        expect(page.locator("#login")).to_be_visible()
        expect(page.locator("#hint")).to_have_text(
            re.compile("has been removed" if how == "removed" else "^$")
        )
        assert first.token not in page.evaluate("JSON.stringify(sessionStorage)")
        page.get_by_label("Token", exact=True).fill(second.token)
        page.keyboard.press("Enter")
    expect(page.locator("#viewer")).to_have_text(second.name)
    assert "Tinted" not in page.locator("main").inner_html() and not page.locator("img").count()
    for team in (second, first)[: 1 if how == "removed" else 2]:
        team.remove()


def test_a_worker_in_one_long_call_after_another_is_drawn_with_the_frames_age_and_holder(
    page, tls_box, tmp_path
):
    def call_twice():
        for gate in gates:
            env.call("wait_for", str(gate))

    gates = tmp_path / "first", tmp_path / "second"
    visit(page, tls_box)
    with (
        ThreadPoolExecutor() as threads,
        farm_client.make("Tinted-v0", tls_box.address, call_timeout=300) as env,
    ):
        env.reset(seed=7)
        row, calls = row_of(page, tls_box, env.lease_id), threads.submit(call_twice)
        try:
            expect(row.locator(".state")).to_have_text(re.compile("busy|stuck"))
            row.get_by_role("button").click()
            expect(page.locator(".why")).to_contain_text("will be drawn when its call ends")
            gates[0].touch()
            expect_red(page, 7)
            expect(page.locator("#frames .holder")).to_have_text(tls_box.held()[0]["holder"])
            expect(page.locator("#frames .when")).to_have_text(re.compile(r"drawn ([2-9]|\d\d+) s ago"))
        finally:
            for gate in gates:
                gate.touch()
        calls.result()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_stuck_workers_come_first_and_all_text_has_a_contrast_of_four_and_a_half(scheme, page, tls_box):
    def varied(status):
        workers = statuses.shared(statuses.enlarged(status))["workers"]
        changes = [{}, {"busy": 3}, {"state": "idle"}, {"stuck": True}]
        changes.append({"stuck": True, "state": "starting", "busy": 47})
        return status | {"room": 0, "workers": [*map(dict.__or__, workers, changes)]}

    faint = """() => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
        const luminance = (colours) => {
            for (canvas.fillStyle of ["white", ...colours]) canvas.fillRect(0, 0, 1, 1);
            const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
                .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        const grounds = (one) =>
            one ? [...grounds(one.parentElement), getComputedStyle(one).backgroundColor] : [];
        const hasText = (one) => [...one.childNodes].some((node) => node.data?.trim());
        return [...document.querySelectorAll("header *, main *")].filter(hasText).filter((one) => {
            const ratio = luminance(grounds(one)) / luminance([...grounds(one), getComputedStyle(one).color]);
            return Math.max(ratio, 1 / ratio) < 4.5;
        }).map((one) => one.outerHTML.slice(0, 80));
    }"""
    page.emulate_media(color_scheme=scheme)
    entry = crash(page, tls_box, "exits")
    with farm_client.make("Tinted-v0", tls_box.address):
        visit(page, tls_box, varied)
        states = page.locator("#workers .state")
        expect(states).to_have_text(["stuck", "stuck starting 47 s", "held", "busy 3 s", "idle"])
        entry.locator("summary").click()
        expect(entry.locator("pre")).to_contain_text("line 299")
        assert page.evaluate(faint) == []
        page.goto("about:blank")
