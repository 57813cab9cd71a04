"""The system's own Chromium, so that playwright downloads none."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright


@asynccontextmanager
async def chromium():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "install chromium"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        async with browser:
            yield browser
