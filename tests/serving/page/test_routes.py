"""Who gets which of the page's routes."""

import re

import httpx
import pytest

from rlserve.serving.page import routes
from tests.serving.in_process import in_process
from tests.serving.page.served import served


@pytest.fixture
def service(tmp_path, monkeypatch):
    with in_process(tmp_path, monkeypatch, api_key="full", generate_key="limited") as service:
        yield service


@pytest.fixture(scope="module")
def get():
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as http:
        yield lambda url, key=None: http.get(url, headers={"Authorization": f"Bearer {key}"} if key else {})


@pytest.mark.slow
def test_the_files_need_no_key_and_the_data_needs_the_full_one(service, get):
    with served(service, "/lab/sd3") as url:
        page = get(url)
        assert (page.status_code, str(page.url)) == (200, f"{url}/")
        assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        links = re.findall(r'(?:src|href)="([^"]*)"', page.text)
        assert {get(page.url.join(link)).status_code for link in links} == {200}
        assert [get(f"{url}/live/state", key).status_code for key in (None, "limited", "full")] == [401, 403, 200]
        assert get(f"{url}/live/state?span=week", "full").json()["error"]["param"] == "span"
        assert get(f"{url}/live/routes.py", "full").status_code == 404


@pytest.mark.slow
def test_the_plots_go_on_while_the_publisher_is_silent(service, get, monkeypatch):
    monkeypatch.setattr(routes, "_STATUS_TIMEOUT", 0.05)
    with served(service) as url, service.paused():
        state = get(f"{url}/live/state", "full").json()
    assert state["status"] is None and "publisher" in state["status_error"]
    assert state["timeline"][0]["queued"] == 0
