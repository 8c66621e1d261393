import pytest
from playwright.sync_api import sync_playwright

from tests.browser.lab import Lab, Notebook, launch_browser


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    lab.stop()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1300, "height": 1400})
    page, errors = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("dialog", lambda dialog: dialog.accept())
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    context.close()
    assert not [error for error in errors if "slotviz" in error or "blob:" in error]


@pytest.fixture
def open_notebook(lab, page):
    yield lambda cells, kernel="ipykernel7": Notebook(lab, page, lab.write(cells, kernel))
    lab.end_kernels()
