"""The live page, in headless Chromium."""

import asyncio
import contextlib
import itertools
import re
import time
from urllib.parse import urlsplit

import pytest
import trustme
from playwright.async_api import Error, async_playwright, expect

from kvrelay import Sampling
from kvrelay_core.access import Guard, Tls
from router_service.server import listen
from support.chats import CHAT, served, with_template
from support.checkpoints import ENGLISH, random_prompt
from support.cluster import until
from support.processes import program
from support.proxy import Proxy, html
from support.tiers import empty_pools

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUICK_POLLS = "const wait = setTimeout; window.setTimeout = (call, ms) => wait(call, Math.min(ms, 100));"
ONLY_E = {"logit_bias": {70: 100}}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture(scope="module")
async def tab(browser):
    """One for all tests, because each new one starts a process."""
    page = await browser.new_page(ignore_https_errors=True)
    await page.add_init_script(QUICK_POLLS)
    return page


@pytest.fixture
async def open_page(tab, cluster):
    """Fails the test if the page throws, or asks for anything outside its own address."""
    problems, listeners = [], {}

    async def open_page(url, width=1280, **fields):
        """`fields` are added to each request for an answer."""
        url = url if isinstance(url, str) else f"http://{url.addresses.http}"
        own = urlsplit(url).netloc.rpartition("@")[2] + urlsplit(url).path
        listeners.update(
            pageerror=problems.append,
            request=lambda request: own in request.url or problems.append(request.url),
            console=lambda message: "Security Policy" in message.text and problems.append(message.text),
        )
        for event, listener in listeners.items():
            tab.on(event, listener)
        if fields:
            await tab.route(
                "**/completions",
                lambda route: route.continue_(post_data=route.request.post_data_json | fields),
            )
        await tab.set_viewport_size({"width": width, "height": 844})
        await tab.goto(url)
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    await tab.unroute_all()
    await tab.goto("about:blank")
    assert not problems


@pytest.fixture
async def password_boxes(tab):
    """The address of each box that the browser would show. Each is cancelled."""
    boxes, session = [], await tab.context.new_cdp_session(tab)

    async def send(method, event, **more):
        with contextlib.suppress(Error):  # the request has ended meanwhile
            await session.send(method, {"requestId": event["requestId"], **more})

    async def cancel(event):
        boxes.append(event["request"]["url"])
        await send("Fetch.continueWithAuth", event, authChallengeResponse={"response": "CancelAuth"})

    session.on("Fetch.requestPaused", lambda event: send("Fetch.continueRequest", event))
    session.on("Fetch.authRequired", cancel)
    await session.send("Fetch.enable", {"handleAuthRequests": True})
    yield boxes
    await session.detach()


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def button(page, name):
    return page.get_by_role("button", name=name)


async def send(page, prompt="Hi", max_tokens=8):
    await page.get_by_label("Prompt").fill(prompt)
    await page.get_by_label("Max tokens").fill(str(max_tokens))
    await page.get_by_label("Prompt").press("Control+Enter")


async def shows(page, **texts):
    """By the element's id: its whole text, or a pattern in it."""
    for name, text in texts.items():
        await expect(page.locator(f"#{name}")).to_have_text(text)


async def polls(page, count=2):
    for _ in range(count):
        await page.wait_for_event("response", lambda response: response.url.endswith("/page/state"))


async def top_of(page, selector):
    return await page.locator(selector).evaluate("(each) => each.getBoundingClientRect().top + scrollY")


async def test_a_prompt_shows_its_answer_its_trace_and_its_latency(open_page, server):
    page = await open_page(server.url())
    await shows(page, state="ready")
    await expect(page.locator("#pods .address")).to_have_text([pod["address"] for pod in server.pods()])
    await page.get_by_label("Temperature").fill("0")
    await page.get_by_label("Raw").check()
    await send(page, "Count with me: " + "one two three " * 30 + "one", max_tokens=2)
    await shows(page, answer="two three", progress=re.compile("Cut off by Max tokens"))
    await expect(fact(page, "Answer")).to_have_text(re.compile(r"^2 tokens"))
    for plot in ("first_token", "token_gap"):
        await expect(page.locator(f"#{plot} circle.median").first).to_be_visible()

    await send(page, max_tokens=99999)
    await shows(page, error=re.compile("^max_tokens must be from 0 to"), answer="two three")


async def test_a_frozen_decode_pod_is_not_ready_and_its_answer_says_what_it_waits_for(open_page, server):
    page = await open_page(server.url(), ignore_eos=True)
    (decode,) = (child for child in server.children() if "decode" in child.cmdline())
    await send(page, max_tokens=4000)
    await shows(page, progress="Answering…")
    decode.suspend()
    try:
        await shows(
            page,
            state="not ready",
            why=re.compile(r"^1 of 2 pods down.* decode pod [\d.:]+ does not answer"),
            progress=re.compile(r"Waiting for the decode pod, which has sent nothing for \d+ s"),
        )
    finally:
        decode.resume()
    await page.keyboard.press("Escape")
    await shows(page, state="ready")


async def test_a_trace_has_units_the_reason_for_its_placement_and_a_timeline(open_page, cluster):
    prefill, decode, router = await cluster.pair(chunk_size=128)
    page = await open_page(router, prompt=random_prompt(275), **ONLY_E)
    await page.get_by_label("Raw").check()
    await send(page, max_tokens=30)
    await shows(page, progress=re.compile("Cut off"))
    for name, text in {
        "Prompt": "275 tokens",
        "Computed in": "3 chunks of 18 to 128 tokens",
        "Transferred": "the pages of 274 tokens",
        "First token": re.compile(r"^after [\d.]+ m?s$"),
        "Placement": re.compile(f"to a prefill pod: more than 64 uncached .* {prefill.address} is the only"),
        "Drafts": re.compile(r"^\d+ of \d+ guessed tokens right \(100%\)$"),
    }.items():
        await expect(fact(page, name)).to_have_text(text)
    await expect(page.locator("#pods .drafts div")).to_have_text(["–", re.compile(r"^100% of \d+$")])  # noqa: RUF001
    rows = [("Tokenize", "router"), ("Choose pods", "router"), ("Decode queue", decode.address)]
    rows += [(name, prefill.address) for name in ("Prefill queue", "Compute prompt")]
    rows += [(name, decode.address) for name in ("Transfer pages", "Generate")]
    await expect(page.locator("#timeline :is(.name, .pod)")).to_have_text(list(itertools.chain(*rows)))
    bars = [await bar.bounding_box() for bar in await page.locator("#timeline :is(.prefill, .decode)").all()]
    assert len(bars) == 4
    assert [bar["x"] for bar in bars] == sorted({bar["x"] for bar in bars})

    await send(page, max_tokens=1)
    await expect(fact(page, "Prompt")).to_have_text("275 tokens, of which 272 cached")
    await expect(fact(page, "Computed in")).to_have_text("1 chunk of 2 tokens")
    await expect(fact(page, "Placement")).to_contain_text("stays on the decode pod: at most 64 uncached")


async def test_a_pods_tiers_show_their_size_hits_and_errors_and_keep_their_lines(open_page, cluster):
    decode = await cluster.pod("decode", host_cache_mib=8, peer_cache="on")
    router, prompt = await cluster.router(decode), random_prompt(300)
    page = await open_page(router, prompt=prompt)
    lines = page.locator("#pods .tier > :not(.bar)")
    await expect(lines).to_have_text(["host: 0 B of 8 MiB", "0 tokens served", "peer", "0 tokens served"])
    before = await top_of(page, "#reply")

    await router.client.generate(prompt, Sampling(max_tokens=1))
    await empty_pools(cluster)
    await page.get_by_label("Raw").check()
    await send(page)
    await expect(fact(page, "Prompt")).to_have_text("300 tokens, of which 288 cached (from host memory)")
    decode.pod.tiers.local[0]._warn("a block is damaged")
    size = re.compile(r"^host: [\d.]+ [KM]iB of 8 MiB$")
    await expect(lines).to_have_text([size, "288 tokens served, 1 error", "peer", "0 tokens served"])
    assert await top_of(page, "#reply") == before

    await decode.stop()
    await expect(lines).to_have_text(["host", "–", "peer", "–"])  # noqa: RUF001
    assert await top_of(page, "#reply") == before


async def test_it_follows_load_and_chunk_size_and_redraws_only_changes(open_page, cluster):
    _, decode, router = await cluster.pair(kv_cache_tokens=32768)
    page = await open_page(router)
    numbers = page.locator("#pods tr:nth-child(2) .number:not(.drafts) div")
    await expect(numbers).to_have_text(["0", "0", "0", "2,048"])
    await page.locator("#pods .address").last.select_text()
    await page.evaluate("""() => {
        window.changes = 0;
        const all = {subtree: true, childList: true, attributes: true, characterData: true};
        new MutationObserver((records) => (changes += records.length)).observe(health, all);
    }""")
    stream = router.client.stream("A", Sampling(ignore_eos=True, n=2))
    await anext(stream)
    await expect(numbers).to_have_text(["2", "0", "0", "512"])
    await stream.aclose()
    await expect(numbers.first).to_have_text("0")
    assert await page.evaluate("[getSelection().toString(), changes]") == [decode.address, 0]


async def test_an_answer_survives_stray_clicks_and_keys_and_esc_stops_it(open_page, cluster):
    decode = await cluster.pod("decode", draft_tokens=0)
    router = await cluster.router(decode)
    page = await open_page(router, **ONLY_E)
    await page.get_by_label("Prompt").fill("Hi")
    gate = decode.hold_at(3)
    await button(page, "Send").dblclick()
    await shows(page, answer="eee")
    await page.get_by_label("Max tokens").press("Enter")
    await page.get_by_label("Prompt").press("Control+Enter")
    async with page.context.expect_page() as opened:
        await page.get_by_role("link", name="/metrics").click()
    await (await opened.value).close()
    gate, earlier = decode.hold_at(5), gate
    earlier.set()
    await shows(page, answer="eeeee")
    await page.keyboard.press("Escape")
    await shows(page, progress="Stopped.", answer="eeeee", error="")
    await expect(fact(page, "Request")).to_have_text(re.compile(r"^\w{12}-\d+$"))
    await expect(fact(page, "Answer")).to_contain_text("5 tokens")
    await expect(page.locator("#timeline .name").last).to_have_text("Generate")
    await until(lambda: not router.router.admission.num_requests)

    gate, earlier = decode.hold_at(2), gate
    earlier.set()
    await button(page, "Send").click()
    await shows(page, answer="ee")
    await button(page, "Stop").dblclick()
    await shows(page, progress="Stopped.", answer="ee")
    gate.set()
    await cluster.idle()
    assert (await router.metrics())("kvrelay_router_requests_total") == 2


async def test_a_long_prompt_shows_its_progress_and_keeps_its_id_when_stopped(open_page, cluster, caplog):
    caplog.set_level("INFO")
    prefill, _, router = await cluster.pair(chunk_size=128)
    page = await open_page(router, prompt=random_prompt(1001))
    prefill.allow(2)
    await page.get_by_label("Raw").check()
    await send(page)
    await shows(page, progress="Waiting for the prefill pod to compute the prompt: 256 of 1,000 tokens…")
    await button(page, "Stop").click()
    await shows(page, progress="Stopped.")
    await until(lambda: "Request ended" in caplog.messages)
    logged = caplog.records[caplog.messages.index("Request ended")].fields
    await expect(fact(page, "Request")).to_have_text(logged["request_id"])


async def test_an_answer_whose_pod_dies_says_so_and_goes_on(open_page, cluster):
    decode = await cluster.pod("decode", draft_tokens=0)
    page = await open_page(await cluster.router(decode), **ONLY_E)
    decode.hold_at(3)
    await send(page, max_tokens=20)
    await shows(page, answer="eee")
    await decode.stop()
    await shows(page, progress=re.compile("decode pod has gone. Waiting for another"), state="not ready")
    await cluster.pod("decode", port=decode.port)
    await shows(page, answer="e" * 20, state="ready")
    names = await page.locator("#timeline .name").all_inner_texts()
    assert names[names.index("Generate") :][:4] == [
        "Generate",
        "Decode pod failed",
        "Fail over",
        "Decode queue",
    ]
    await expect(fact(page, "Moved")).to_have_text("1 time, to another decode pod")


async def test_a_dead_pod_is_counted_in_few_words_and_rows_keep_their_place(open_page, cluster):
    prefills = sorted([await cluster.pod("prefill") for _ in range(3)], key=lambda pod: pod.port)
    decode = await cluster.pod("decode")
    router = await cluster.router(decode, prefills[1], prefills[0])
    page, addresses = await open_page(router), [pod.address for pod in (*prefills[:2], decode)]
    await expect(page.locator("#pods .address")).to_have_text(addresses)

    async def places():
        found = []
        for width in (390, 800, 1280):
            await page.set_viewport_size({"width": width, "height": 844})
            found += [await top_of(page, each) for each in ("#pods tr:last-child", "#reply")]
        return found

    before = await places()
    await prefills[0].stop()
    await expect(page.locator("#pods .state")).to_have_text(["down", "ready", "ready"])
    why = f"Requests are still served. The prefill pod {addresses[0]} has stopped, or can't be reached."
    await shows(page, state="1 of 3 pods down", why=why)
    await expect(page.locator("#state")).to_have_class("badge warn")
    assert await places() == before

    router.router.fleet.remove(router.view(prefills[0]))  # as `serve` does, whose pod gets a new port
    router.router.fleet.add("prefill", prefills[2].address)
    await expect(page.locator("#pods .address")).to_have_text([prefills[2].address, *addresses[1:]])
    await shows(page, state="ready", why="")
    await router.router.drain()
    await shows(page, state="draining", why=re.compile("takes no new requests"))


@pytest.mark.parametrize("width", [390, 800])
async def test_on_a_narrow_screen_all_is_readable_and_nothing_jumps(open_page, cluster, width):
    _, _, router = await cluster.pair()
    page = await open_page(router, width, logit_bias={70: 100})
    await shows(page, state="ready")
    before = await top_of(page, "#reply"), await top_of(page, "#outcome")
    await send(page, ENGLISH, max_tokens=900)
    await shows(page, progress=re.compile("Cut off"))
    await polls(page)
    assert (await top_of(page, "#reply"), await top_of(page, "#outcome")) == before
    assert await top_of(page, "#trace") > before[1]
    assert await page.evaluate("reply.scrollHeight - reply.scrollTop - reply.clientHeight") < 2
    boxes = await page.locator("#pods td, .plot text, li > *, dd, button, input").evaluate_all(
        "(all) => all.map((each) => each.getBoundingClientRect().toJSON()).filter((box) => box.width)"
    )
    assert all(box["left"] >= 0 and box["right"] <= width and box["height"] >= 11 for box in boxes)
    assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_one_long_gap_flattens_nothing(open_page, cluster):
    router = await cluster.router()
    for ago, seconds in [(200, 10), (100, 0.01), (50, 0.1), (20, 0.02)]:
        router.router.monitor.token_gap.observe(time.monotonic() - ago, seconds)
    page = await open_page(router)
    await shows(page, token_gap_now="Last median 20 ms worst 20 ms", first_token_now="No recent tokens")
    await shows(page, state="not ready", why="No decode pod has been found yet.")
    dots = await page.locator("#token_gap .median").all()
    top, low, middle, _ = [float(await dot.get_attribute("cy")) for dot in dots]
    assert low - middle == pytest.approx((low - top) / 3)
    assert low - middle > 20
    router.router.monitor.token_gap.observe(time.monotonic() + 60, 0.03)  # it stays current for the test
    await shows(page, token_gap_now="Now median 30 ms worst 30 ms")


async def test_a_key_that_comes_with_a_restart_is_asked_for_once(open_page, cluster, password_boxes):
    router = (await cluster.router(await cluster.pod("decode"))).router
    async with listen(router, "127.0.0.1", 0, 0, Guard()) as addresses:
        page = await open_page(f"http://{addresses.http}")
        await shows(page, state="ready")
    await shows(page, state="no answer", why=re.compile("^The router can't be reached"))
    await send(page)
    await shows(page, error=re.compile("^The router can't be reached"))
    async with listen(router, "127.0.0.1", 0, int(addresses.http.rpartition(":")[2]), Guard(["clé"])):
        await shows(page, state="locked", why="The router needs its API key.")
        for key, why in [("wrong", "The router has refused that API key."), ("clé", "")]:
            await page.get_by_label("API key").fill(key)
            await button(page, "Use key").click()
            await shows(page, why=why)
        await send(page)
        await shows(page, state="ready", progress=re.compile("Cut off|Finished"))
        await expect(page.get_by_label("API key")).to_be_hidden()
    assert not password_boxes


async def test_a_cancelled_password_box_leaves_advice(open_page, cluster, password_boxes):
    router = await cluster.router(guard=Guard(["key"]))
    page = await open_page(router)
    await expect(page.locator("section")).to_contain_text("give the key as the password")
    assert password_boxes == [f"http://{router.addresses.http}/"]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_it_works_with_the_key_in_its_address(open_page, cluster, tmp_path, scheme):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    guard = Guard(["key"], Tls(pem, pem) if scheme == "https" else None)
    router = await cluster.router(await cluster.pod("decode"), guard=guard)
    page = await open_page(f"{scheme}://anyone:key@{router.addresses.http}/", **ONLY_E)
    await send(page)
    await shows(page, state="ready", answer="e" * 8)


async def test_behind_a_proxy_it_streams_and_puts_the_proxys_answers_in_plain_words(open_page, cluster):
    decode = await cluster.pod("decode", draft_tokens=0)
    router = await cluster.router(decode)
    async with Proxy(router.addresses.http) as proxy:
        page = await open_page(proxy.url, **ONLY_E)
        decode.hold_at(3)
        await send(page)
        await shows(page, answer="eee")
        proxy.cut()
        await shows(page, error="The connection to the router broke before the answer had ended.")
        await router.stop()
        for instead, words in [
            (None, "A proxy answered in the router's place (HTTP 502). The router may be down."),
            (lambda: html(200, "Sign in"), re.compile(r"\(HTTP 200\)\. Reload the page")),
        ]:
            proxy.instead = instead
            await send(page)
            await shows(page, state="no answer", why=words, error=words, answer="eee")


async def test_a_full_router_says_when_to_try_again(open_page, cluster):
    decode = await cluster.pod("decode")
    router = await cluster.router(decode, max_requests=1)
    page, gate = await open_page(router, **ONLY_E), decode.hold_at(0)
    other = asyncio.create_task(router.client.generate("A", Sampling(max_tokens=1)))
    await until(lambda: decode.is_held)
    await send(page)
    await shows(page, error="The router has too many requests. Try again in 1 s.", progress="")
    gate.set()
    await other
    await cluster.idle()
    await send(page)
    await shows(page, answer="e" * 8, error="")


async def test_reasoning_has_a_panel_of_its_own(open_page, cluster, templated):
    folder = templated["qwen_xml"]
    router = await cluster.router(await cluster.pod("decode", folder=folder), folder=folder)
    page = await open_page(router, **ONLY_E)
    await send(page)
    await shows(page, reasoning="e" * 8, answer="")
    await page.get_by_text("Reasoning").click()
    await expect(page.locator("#reasoning")).to_be_hidden()
    await page.get_by_label("Raw").check()
    await send(page)
    await shows(page, reasoning="", answer="e" * 8)
    await expect(page.get_by_text("Reasoning")).to_be_hidden()


async def test_names_errors_and_the_models_words_stay_text(open_page, cluster, tiny, tmp_path):
    folder = with_template(tiny, tmp_path / MARKUP, "qwen_xml")
    decode = await cluster.pod("decode", folder=folder)
    router = await cluster.router(decode, folder=folder)
    bias = {served(folder).tokenizer.token_id("</think>"): 100}
    page = await open_page(router, guided_choice=[MARKUP], logit_bias=bias)
    router.view(decode).address = MARKUP
    await send(page, max_tokens=200)
    for name in ("answer", "model", "pods", "timeline", "trace"):
        await expect(page.locator(f"#{name}")).to_contain_text(MARKUP)
    await expect(page.locator("img")).to_have_count(0)


READ_STREAM = """async (url) => {
    const messages = [{role: "user", content: "Hi"}];
    const body = {messages, max_tokens: 3, logit_bias: {70: 100}, stream: true};
    const headers = {"Content-Type": "application/json", Authorization: "Bearer key"};
    const reply = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
    let text = "";
    for await (const piece of reply.body.pipeThrough(new TextDecoderStream())) text += piece;
    const events = text.split("\\n\\n").slice(0, -2).map((line) => JSON.parse(line.slice("data: ".length)));
    return [events.map((event) => event.choices[0].delta.content), reply.headers.has("X-Request-Id")];
}"""


async def test_a_page_of_another_origin_streams_an_answer_only_if_its_origin_is_listed(browser, cluster):
    pod, origin = await cluster.pod("decode"), f"http://{(await cluster.router()).addresses.http}"
    listed = await cluster.router(pod, guard=Guard(["key"]), cors_origins=[origin])
    async with await browser.new_page() as page:
        await page.goto(f"{origin}/healthz")
        assert await page.evaluate(READ_STREAM, f"http://{listed.addresses.http}{CHAT}") == [["e"] * 3, True]
        for origins in ([], ["https://app.example"]):
            other = await cluster.router(pod, cors_origins=origins)
            with pytest.raises(Error, match="Failed to fetch"):
                await page.evaluate(READ_STREAM, f"http://{other.addresses.http}{CHAT}")
