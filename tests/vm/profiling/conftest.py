import pytest

import relaxvm
from relaxvm import VirtualMachine
from tests import requirements
from tests.support import normal
from tests.vm.profiling.samples import hostile_model


@pytest.fixture(scope="module")
def hostile():
    return relaxvm.explain(VirtualMachine(relaxvm.compile(hostile_model())), "main", normal(3, 8), repeat=1)


@pytest.fixture(scope="module")
def browser():
    path = requirements.chromium()
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def open_page(browser, tmp_path):
    """A page may fetch nothing, and log no error."""
    problems, page = [], browser.new_page()
    page.set_default_timeout(10_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_page(html, width=1280, scheme="light"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.goto("about:blank")
        (tmp_path / "page.html").write_text(html)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert not problems
