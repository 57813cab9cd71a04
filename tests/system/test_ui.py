"""The page in Chromium, against a real control plane. Only installing the browser needs root."""

import asyncio
import math

import pytest
from aiohttp import web
from playwright.async_api import expect

from gpupoold.api.resources.crds import POOL
from gpupoold.net.serving import serving
from gpupoold.objects.events import event_on
from gpupoold.settings.address import Address
from tests.support import NAMESPACE, node, pool, tenant, workload
from tests.support.browser import chromium
from tests.support.proxy import Proxy, hang_up
from tests.support.ui import Ui
from tests.support.waiting import PATIENCE

MARKUP = "</p><img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script>"

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
async def page():
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 1280, "height": 600})
        page.set_default_timeout(PATIENCE * 1000)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield page
    assert errors == []


def card(page, name):
    return page.locator(".node", has_text=name)


async def test_an_owner_follows_a_reclaim_by_keyboard_and_no_update_gets_in_the_way(cluster, page):
    others = (node(f"spare-{n:02}", 1, labels={"gpupoold.dev/lend": "false"}) for n in range(64))
    await cluster.create(node("gpu-1", 4), *others, pool(), workload("chat", 4))
    _, ui = await asyncio.gather(cluster.operator(), Ui.start_on(cluster))
    asked, press = [], page.keyboard.press
    page.on("request", lambda request: asked.append(request.url))
    await page.goto(ui.url)
    await expect(page.locator("#workloads")).to_contain_text("4 of 4 ready")
    await expect(page.get_by_role("img", name="Sun: open 00:00-24:00")).to_be_visible()

    await press("/")
    await page.keyboard.type("chat")
    await expect(page.locator(".node")).to_have_count(1)
    for _ in range(1 + await page.locator("#legend button").count()):
        await press("Tab")
    await press("Enter")
    explanation = page.get_by_role("dialog", name="node gpu-1")
    await expect(explanation).to_contain_text("tenants hold 0 and 4 are lent")

    await press("Tab")
    await cluster.create(tenant("job", 2, preempts=False), tenant("huge", 16))
    await expect(explanation).to_contain_text("tenants hold 2 and 2 are lent")
    await expect(explanation.get_by_role("link").first).to_be_focused()
    await press("Escape")
    await expect(card(page, "gpu-1")).to_be_focused()
    await expect(card(page, "gpu-1").get_by_role("img")).to_have_text("TTLL")
    await expect(page.locator("#workloads")).to_contain_text("no GPU is free to lend")
    await expect(page.locator("#drains")).to_contain_text("for pod default/job")

    await page.locator("#tenants").get_by_role("link", name="default/huge").click()
    await expect(page.get_by_role("dialog")).to_contain_text("too little nvidia.com/gpu")
    await page.reload()
    await expect(page.get_by_role("dialog")).to_contain_text("too little nvidia.com/gpu")
    await press("Escape")

    await page.get_by_role("button", name="skipped 64").press("Enter")
    await page.get_by_role("button", name="Next").press("Enter")
    await expect(page.locator(".node > b")).to_have_text([f"spare-{n}" for n in range(60, 64)])
    await page.get_by_role("button", name="Previous").press("Enter")
    await card(page, "spare-50").focus()
    scrolled = await page.evaluate("scrollY")
    await cluster.delete(node("spare-59"))
    await expect(card(page, "spare-60")).to_be_attached()
    await expect(card(page, "spare-50")).to_be_focused()
    assert await page.evaluate("scrollY") == scrolled > 0
    assert all(url.startswith(ui.url) for url in asked)


async def test_text_stays_text_other_sites_get_nothing_and_an_outage_is_shown(cluster, page):
    made = await cluster.create(node("gpu-1"), workload(), pool())
    message = f"{'b' * 253} on gpu-1: {MARKUP}"
    subject = NAMESPACE, "pool", made["metadata"]["uid"]
    event = event_on(POOL, *subject, "Unhealthy", message, warning=True)
    await cluster.create({"apiVersion": "v1", "kind": "Event", **event})
    await cluster.patch(workload(), status={"unplaced": MARKUP, "lastError": MARKUP})
    async with Proxy(cluster.plane) as proxy:
        ui = await Ui.start_on(cluster, proxy.kubeconfig())
        await page.set_viewport_size({"width": 360, "height": 700})
        await page.goto(f"{ui.url}#kind=workload&name=chat")
        for place in ("#drains", "#workloads", "dialog dl"):
            await expect(page.locator(place)).to_contain_text(MARKUP)
        assert await page.locator("main img, main script, dialog img, dialog script").count() == 0
        assert await page.title() == "gpupoold"
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360

        for scheme, background in (("light", "245, 246, 248"), ("dark", "14, 17, 22")):
            await page.emulate_media(color_scheme=scheme)
            await expect(page.locator("html")).to_have_css("background-color", f"rgb({background})")

        await check_from_another_site(await page.context.browser.new_page(), ui.url)

        proxy.inject(hang_up, times=math.inf)
        proxy.cut()
        for place in ("#problem", "dialog"):
            await expect(page.locator(place)).to_contain_text("Cannot reach the cluster")
            await expect(page.locator(place)).to_contain_text("This is the state at")
        await expect(card(page, "gpu-1")).to_be_attached()
        proxy.heal()
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#problem")).to_be_empty()
        await ui.stop()
        await expect(page.locator("#problem")).to_contain_text("gpupoold ui does not answer")


async def check_from_another_site(page, url):
    async def site(_):
        return web.Response(text=f'<iframe src="{url}"></iframe>', content_type="text/html")

    app = web.Application()
    app.router.add_get("/", site)
    async with serving(app, Address("127.0.0.1", 0), "another site") as address:
        await page.goto(f"http://{address}/")
        attempt = "([url, mode]) => fetch(url, {mode}).then(() => 'answered', () => 'refused')"
        for mode in ("cors", "no-cors"):
            assert await page.evaluate(attempt, [f"{url}state", mode]) == "refused"
        assert url not in [frame.url for frame in page.frames]
        await page.close()
