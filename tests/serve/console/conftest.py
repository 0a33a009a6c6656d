import importlib.util

import pytest

from tests.serve.console.kit import FRAGMENT, chromium, chromium_path, served
from tests.serve.console.puppet import Puppet
from tests.support.needs import missing

# The page polls and retries once a second, which would be most of these tests' time.
HURRY = """{
  const later = setTimeout;
  window.setTimeout = (work, delay) => later(work, delay === 1000 ? 300 : delay);
}"""


@pytest.fixture(scope="module")  # no wider: Playwright keeps an asyncio loop running in this thread
def browser():
    if not (chromium_path() and importlib.util.find_spec("playwright")):
        missing("needs playwright, and chromium on the PATH or in RETINUE_CHROMIUM")
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with chromium() as launched:
        yield launched


@pytest.fixture
def puppet():
    return Puppet()


@pytest.fixture
def site(puppet):
    with served() as running:
        running.call(running.s.host, "desk", puppet.agent)
        yield running


@pytest.fixture
def blank(browser):
    """A page that fails the test if a script throws, or breaks the Content-Security-Policy."""
    faults = []
    with browser.new_context(viewport={"width": 1360, "height": 800}) as context:
        page = context.new_page()
        page.add_init_script(HURRY)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest.fixture
def page(site, blank):
    """Signed in, and showing the conversation desk/ana."""
    blank.goto(site.url + FRAGMENT)
    blank.goto(site.url + "#desk/ana")
    blank.get_by_text("No turns yet").wait_for()
    return blank
