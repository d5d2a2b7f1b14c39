"""The live page, in headless Chromium."""

import pytest
from playwright.async_api import Error, async_playwright, expect

from kvrelay import Sampling
from kvrelay_core.access import Guard
from support.chats import CHAT, served, with_template
from support.checkpoints import ENGLISH
from support.processes import program

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
async def open_page(browser):
    """Fails the test if the page throws, or asks another host for anything."""
    page, problems = await browser.new_page(), []

    async def open_page(url):
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.on(
            "console", lambda message: "Security Policy" in message.text and problems.append(message.text)
        )
        await page.goto(url)
        return page

    yield open_page
    await page.close()
    assert not problems


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


async def test_a_prompt_shows_its_answer_its_trace_and_its_latency(open_page, server):
    page = await open_page(server.url())
    await expect(page.locator("#state")).to_have_text("ready")
    await expect(page.locator("#pods td:nth-child(2)")).to_have_text(
        [pod["address"] for pod in server.pods()]
    )
    await page.get_by_label("Prompt").fill("Count with me: " + "one two three " * 30 + "one")
    await page.get_by_label("Max tokens").fill("2")
    await page.get_by_label("Temperature").fill("0")
    await page.get_by_label("Raw").check()
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#answer")).to_have_text("two three")
    await expect(fact(page, "placement")).to_have_text("remote")
    await expect(fact(page, "completion tokens")).to_have_text("2")
    for plot in ("first_token", "token_gap"):
        await expect(page.locator(f"#{plot} circle.median").first).to_be_visible()

    await page.get_by_label("Max tokens").fill("99999")
    await page.get_by_label("Prompt").press("Control+Enter")
    await expect(page.get_by_role("alert")).to_contain_text("max_tokens must be from 0 to")


async def test_it_follows_load_and_chunk_size_and_says_when_things_are_gone(open_page, cluster):
    prefill, _, router = await cluster.pair(kv_cache_tokens=32768)
    page = await open_page(f"http://{router.addresses.http}")
    numbers = page.locator("#pods tr:nth-child(2) td.number")
    await expect(numbers).to_have_text(["0", "0", "0", "2048"])
    stream = router.client.stream("A", Sampling(ignore_eos=True, n=2))
    await anext(stream)
    await expect(numbers).to_have_text(["2", "0", "0", "512"])
    await stream.aclose()

    prefill.allow(0)
    await page.get_by_label("Prompt").fill(ENGLISH)
    await page.get_by_role("button", name="Send").click()
    await expect(numbers.first).to_have_text("1")
    await page.get_by_role("button", name="Stop").click()
    await expect(numbers.first).to_have_text("0")

    await prefill.stop()
    await expect(page.locator("#pods td.bad")).to_contain_text("unreachable")
    await router.stop()
    await expect(page.locator("#state")).to_contain_text("no answer from the router")


async def test_names_errors_and_the_models_words_stay_text(open_page, cluster, tiny, tmp_path):
    folder = with_template(tiny, tmp_path / MARKUP, "qwen_xml")
    decode = await cluster.pod("decode", folder=folder)
    router = await cluster.router(decode, folder=folder)
    page = await open_page(f"http://{router.addresses.http}")
    router.view(decode).address = MARKUP

    async def dictate_the_answer(route):
        bias = {served(folder).tokenizer.token_id("</think>"): 100}
        await route.continue_(
            post_data=route.request.post_data_json | {"guided_choice": [MARKUP], "logit_bias": bias}
        )

    await page.route("**/v1/chat/completions", dictate_the_answer)
    await page.get_by_label("Prompt").fill("Hi")
    await page.get_by_role("button", name="Send").click()
    for place in (
        page.locator("#answer"),
        page.locator("#model"),
        page.locator("#pods"),
        fact(page, "decode pod"),
    ):
        await expect(place).to_contain_text(MARKUP)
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
