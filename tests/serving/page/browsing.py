"""What a person does and sees on the page, in Chromium."""

import base64
import io

import numpy as np
from PIL import Image
from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title = 1"><script>document.title = 2</script> & café'
_AS_PNG = """async (image) => {
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), {width: image.naturalWidth, height: image.naturalHeight});
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL().split(",")[1];
}"""  # noqa: E501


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


def tried(page, prompt, input_image=None):
    """The picture that Try makes of the newest sample with this prompt, and its label."""
    refresh(page)
    page.locator("#samples figure", has_text=prompt).first.get_by_role("button", name="Try").click()
    if input_image:
        expect(page.locator("#try-error")).to_contain_text("doesn't keep input images")
        page.get_by_label("Input images").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": input_image}
        )
    page.get_by_role("button", name="Generate both").click()
    expect(page.locator(".side b")).to_have_count(2)
    return page.locator("#right-result :is(img, video)"), page.locator("#right-result b").inner_text()
