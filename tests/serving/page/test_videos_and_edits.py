"""Both pages in Chromium, with an edit model and with a video model."""

import contextlib
import functools
import http.server
import json
import threading
from dataclasses import asdict
from statistics import fmean

import pytest
from playwright.sync_api import expect

from rlserve.cli import main
from rlserve.videos import to_mp4
from tests.media import played, saved
from tests.service import difference
from tests.serving.page.browsing import fits_its_width, shown, tried
from tests.serving.page.served import served
from tests.serving.toy_service import toy_service
from tests.toys.case import picture

pytestmark = pytest.mark.slow
SMALL = {"steps": 2, "width": 32, "height": 16, "max_sequence_length": 16}
# The page's own policy doesn't let a script fetch a blob by its URL.
_KEEP_BLOBS = """() => {
    const urlOf = URL.createObjectURL;
    window.blobs = {};
    URL.createObjectURL = (blob) => {
        const url = urlOf(blob);
        blobs[url] = blob;
        return url;
    };
}"""
# What is drawn on top at points across the table's head, at each scroll position. A caption or a video must not be.
_OVER_THE_HEAD = """() => {
    const found = new Set(), head = [...document.querySelectorAll("thead")].at(-1);
    for (let top = 0; top < document.body.scrollHeight; top += 15) {
        scrollTo(0, top);
        for (const cell of head.querySelectorAll("th")) {
            const box = cell.getBoundingClientRect(), there = document.elementFromPoint(box.x + 30, box.y + 15);
            if (there && !head.contains(there)) found.add(there.tagName);
        }
    }
    return [...found];
}"""


@pytest.fixture(scope="module", params=["klein_images", "wan-i2v-a14b"])
def toy(request, tmp_path_factory):
    with toy_service(request.param, tmp_path_factory.mktemp("toy")) as toy:
        toy.video = "wan" in request.param
        toy.options = SMALL | ({"frames": 5} if toy.video else {})
        yield toy


def test_the_form_edits_and_makes_videos(page, toy, unpaced):
    with served(toy.service) as url:
        page.goto(url)
        page.get_by_label("Prompt", exact=True).fill(prompt := 'a "fox"\n--in a café')
        page.get_by_label("Input images").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(0, 64, 64))}
        )
        for name, value in toy.options.items():
            page.locator(f"#setting-{name}").fill(str(value))
        page.get_by_role("button", name="Generate both").click()
        expect(page.locator(".side b")).to_have_text(["base model", "tuned@1"])
        result, width = ("video", "videoWidth") if toy.video else ("img", "naturalWidth")
        expect(page.locator(f"#right-result {result}")).to_have_js_property(width, 32)
        expect(page.locator("#samples .prompt")).to_have_count(2)
        assert page.locator("#samples .prompt").all_text_contents() == [prompt, prompt]


@pytest.mark.not_in_ci
def test_try_asks_for_the_sample_s_input_image_and_makes_it_again(page, toy, unpaced):
    options = toy.options | {"input_images": [[picture(1, 64, 64)]], "input_size": "keep"}
    options |= {"guidance_scale_2": 7, "negative_prompt": "fog", "width": 64, "height": 64} if toy.video else {}
    with served(toy.service) as url:
        batch = toy.policy.rollout("a jay", seed=3, scale=2, window=[0], **options)
        page.goto(url)
        page.evaluate(_KEEP_BLOBS)
        result, label = tried(page, "a jay", saved(picture(1, 64, 64)))
        assert label == "tuned@1 ×2"
        if toy.video:
            data = result.evaluate("async (video) => [...new Uint8Array(await blobs[video.src].arrayBuffer())]")
            assert difference(played(bytes(data))[1], played(to_mp4(batch.videos[0], 16))[1]) == 0
        else:
            assert difference(shown(result), batch.pil()[0]) <= 1


@contextlib.contextmanager
def folder_on_loopback(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def report(toy, tmp_path_factory):
    """The address and the records of a run that was interrupted when base had 4 samples, and the adapter 3."""
    folder, client, calls = tmp_path_factory.mktemp("report"), toy.service.connect(), iter(range(100))
    (folder / "prompts.txt").write_text("a fox\na jay\na cat\nan elk\n")
    picture(0, 64, 64).save(folder / "input.png")
    client.profile, generate = asdict(toy.service.engine.profile), client.generate

    def interrupted(*args, **options):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return generate(*args, **options)

    flags = "--lora tuned --size 32x16 --steps 2 --max-sequence-length 16 --batch-size 1" + " --frames 5" * toy.video
    paths = ["--prompts", folder / "prompts.txt", "--image", folder / "input.png", "--out", folder / "out"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "generate", interrupted)
        patch.setattr("rlserve.cli.options.connect", lambda _: contextlib.nullcontext(client))
        assert main(["generate", *flags.split(), *map(str, paths), "--reward", "color:red"]) == 130
    with folder_on_loopback(folder / "out") as url:
        yield url, [json.loads(line) for line in (folder / "out/results.jsonl").read_text().splitlines()]


def test_the_report_opens_with_counts_and_means_over_the_same_samples(page, report):
    url, records = report
    page.goto(url)
    rows = page.locator("table").first.locator("tbody tr")
    means = [
        fmean(each["reward"] for each in records if each["lora"] == name and each["seed"] < 3)
        for name in (None, "tuned")
    ]
    assert [row.locator("th, td").all_inner_texts() for row in rows.all()] == [
        ["base", "4 of 4", f"{means[0]:.4g}"],
        ["tuned@1", "3 of 4", f"{means[1]:.4g}"],
    ]
    expect(page.locator("#summary")).to_contain_text("over the 3 ")


def test_the_report_shows_every_column_on_a_phone_and_keeps_its_head_clear(page, report):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(report[0])
    boxes = [each.bounding_box() for each in page.locator("figure :is(img, video)").all()]
    on_a_phone = len(boxes), fits_its_width(page), all(box["x"] + box["width"] <= 390 for box in boxes)
    page.set_viewport_size({"width": 1280, "height": 300})
    assert (on_a_phone, page.evaluate(_OVER_THE_HEAD)) == ((7, True, True), [])
