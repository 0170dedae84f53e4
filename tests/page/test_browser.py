"""The page in Chromium, on a toy model behind the real routes, gateway and publisher."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from rlserve.client.loop import wait_for
from tests.diffusion.test_pictures import saved
from tests.local import Local
from tests.page.served import answered, member, served
from tests.service import QUICK, Reference, difference
from tests.serving.in_process import in_process
from tests.serving.toy_service import toy_service
from tests.toys.case import picture

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title = 1"><script>document.title = 2</script> & café'
_AS_PNG = """async (image) => {
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), {width: image.naturalWidth, height: image.naturalHeight});
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL().split(",")[1];
}"""  # noqa: E501


@pytest.fixture(scope="module")
def engine(sd3):
    with Local(sd3) as local:
        yield local.engine


def shown(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.evaluate(_AS_PNG)))).convert("RGB"))


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def refresh(page):
    """Sooner than the page would."""
    page.locator("#span").dispatch_event("change")


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_shows_versions_samples_and_rewards_and_compares_two_versions(page, engine, tmp_path, monkeypatch, unpaced):
    async def score():
        for listener in service.gateway.listeners:
            for version, value in ((1, 0.25), (2, 0.75)):
                listener(answered(member("policy", version), **{MARKUP: [[value]]}))

    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with in_process(tmp_path, monkeypatch, engine) as service, served(service, "/lab/sd3") as url:
        page.goto(url)
        expect(page.locator("#names")).to_contain_text("Nothing is published")
        expect(page.locator("#plots")).to_contain_text("never reach the service")
        expect(page.locator("#dashboard")).to_be_hidden()

        first, second = Reference(1), Reference(2)
        for step, reference in enumerate((first, second, second)):
            policy = service.publish("policy", reference.model, step=step, keep=3)
        policy.generate(MARKUP, seeds=[2**63 - 1], **QUICK)
        wait_for(score())
        refresh(page)
        expect(page.locator("#samples .prompt")).to_have_text([MARKUP])
        assert difference(shown(page.locator("#samples img")), second.image(MARKUP, 2**63 - 1)) <= 1
        page.locator("summary").press("Enter")
        expect(page.locator("#names td:nth-child(4)")).to_have_text(["unchanged", "new", "new"])
        reward = page.locator(".plot", has_text=f"Reward: {MARKUP}")
        expect(reward).to_contain_text("policy 0.75 (v2, 1 sample)")
        reward.locator("svg").press("ArrowLeft")
        expect(reward).to_contain_text("policy 0.25 (v1, 1 sample)")

        page.get_by_role("button", name="Try").click()
        page.locator("#left").select_option("policy@1")
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator(".side b")).to_have_text(["policy@1", "policy@3"])
        for side, reference in (("left", first), ("right", second)):
            assert difference(shown(page.locator(f"#{side}-result img")), reference.image(MARKUP, 2**63 - 1)) <= 1

        service.publish("policy", first.model, step=3, keep=1)
        refresh(page)
        expect(page.locator("#left option:checked")).to_have_text("policy@1 (gone)")
        expect(page.locator("#names table")).to_be_visible()  # it has stayed open
        page.locator("#right").select_option("base model")
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator("#left-result .error")).to_contain_text("version 1")
        expect(page.locator("#right-result b")).to_have_text("base model")
        assert difference(shown(page.locator("#right-result img")), Reference().image(MARKUP, 2**63 - 1)) <= 1

        page.set_viewport_size({"width": 320, "height": 700})
        assert fits_its_width(page) and page.title() == "rlserve"
        assert all(each.startswith((url, "data:", "blob:")) for each in asked)


def test_it_asks_for_the_key_and_outlives_a_restart(page, tmp_path, monkeypatch):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with in_process(tmp_path, monkeypatch, api_key="full-key", generate_key="limited", page_samples=0) as service:
        with served(service) as url:
            page.goto(url)
            for key, problem in (("wrong", "doesn't accept"), ("limited", "may only generate"), ("clé", "ASCII")):
                enter_key(page, key)
                expect(page.locator("#key-error")).to_contain_text(problem)
            enter_key(page, "full-key")
            expect(page.locator("#samples")).to_contain_text("turned off")
            page.reload()
            expect(page.locator("#connection")).to_have_text("Live")
        refresh(page)
        expect(page.locator("#connection")).to_have_text("Disconnected")
        with served(service, port=int(url.rpartition(":")[2])):
            expect(page.locator("#notices")).to_contain_text("has restarted")
            page.get_by_role("button", name="Forget key").click()
            expect(page.get_by_label("API key")).to_be_visible()
            assert page.evaluate("sessionStorage.length") == 0 and page.locator("#figures *").count() == 0
    assert not any("full-key" in each for each in asked)


@pytest.mark.parametrize(("kind", "result"), [("klein_images", "img"), ("wan-i2v-a14b", "video")])
def test_the_form_edits_and_makes_videos(page, kind, result, tmp_path, unpaced):
    with toy_service(kind, tmp_path) as toy, served(toy.service) as url:
        page.goto(url)
        page.get_by_label("Prompt", exact=True).fill(prompt := 'a "fox"\n--in a café')
        page.get_by_label("Input images").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(0, 64, 64))}
        )
        settings = {"Steps": 2, "Width": 32, "Height": 16, "Text length": 16}
        for label, value in (settings | ({"Frames": 5} if result == "video" else {})).items():
            page.get_by_label(label, exact=True).fill(str(value))
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator(".side b")).to_have_text(["base model", "tuned@1"])
        width = "videoWidth" if result == "video" else "naturalWidth"
        expect(page.locator(f"#right-result {result}")).to_have_js_property(width, 32)
        expect(page.locator("#samples .prompt")).to_have_count(2)
        assert page.locator("#samples .prompt").all_text_contents() == [prompt, prompt]
