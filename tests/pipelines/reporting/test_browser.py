"""The reports as rendered by headless Chromium."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.spatial.distance import pdist

from layertap.pipelines.reporting.charts import COLORS, GRAY, LIGHT_GRAY

FIND_LAYOUT_ERRORS = Path(__file__).with_name("layout.js").read_text()
SWATCH = "<div style='height: 1px; background: {}'></div>"
OFFLINE_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS, timeout=0)


@pytest.fixture
def page(browser):
    with browser.new_page() as new_page:
        new_page.set_default_timeout(300_000)
        yield new_page


@pytest.mark.parametrize("name", ["statement_store", "concept_store", "completion_store", "monitor_store"])
def test_the_page_has_no_layout_errors_console_errors_or_external_requests(name, page, request):
    url, events = (request.getfixturevalue(name).path / "report.html").as_uri(), []
    page.on("request", lambda web_request: events.append(web_request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.goto(url)
    for width in (1440, 1024, 768, 360):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(FIND_LAYOUT_ERRORS) == [], width
    assert events == [url]


def test_layout_check_detects_errors(page, concept_store):
    page.goto((concept_store.path / "report.html").as_uri())
    page.evaluate("() => { for (const text of document.querySelectorAll('text')) text.style.fontSize = '30px' }")
    page.evaluate("() => { document.querySelector('.caption').style.minWidth = '3000px' }")
    errors = "\n".join(page.evaluate(FIND_LAYOUT_ERRORS))
    assert "is clipped" in errors and "overlaps" in errors and "scrolls horizontally" in errors


def test_markup_in_a_completion_a_prompt_or_a_name_is_escaped(page, completion_store, statement_store):
    page.goto((completion_store.path / "report.html").as_uri())
    text = page.locator(".card + .card .completion").first.inner_text()
    assert text.startswith("</div><script>document.title='taken'</script><img src=x onerror=alert(1)>\\u202e So v = ")
    assert page.locator(".prompt").first.inner_text() == "<i>Question 0?"
    assert page.title() == "store: layertap report" and page.locator("script, img, i").count() == 0
    page.goto((statement_store.path / "report.html").as_uri())
    assert page.locator(".models").inner_text().startswith("$x^2$ <b>A-Model")
    assert page.locator("svg text", has_text="$x^2$ <b>A-Model").count() > 5


def test_transcripts_show_markup_and_every_script_as_text_and_color_the_signal(page, monitor_store):
    page.goto((monitor_store.path / "report.html").as_uri())
    transcript = page.locator(".transcript", has_text="True positive").first
    assert transcript.locator(".completion").inner_text()[4:] == (
        "</div><script>document.title='taken'</script><img src=x onerror=alert(1)>\\u202e↵\n你好 危 مرحبا 🙂"
    )
    assert page.title().endswith("layertap report") and page.locator("script, img").count() == 0
    colors = transcript.locator(".positive").evaluate_all(
        "spans => spans.map(span => [span.textContent, getComputedStyle(span).backgroundColor])"
    )
    opacities = {text: float(re.findall(r"[\d.]+", color)[3]) for text, color in colors}
    assert opacities.pop("危") > 0.4 > max(opacities.values(), default=0)


def test_every_row_of_charts_spans_a_wide_page_at_one_text_size(page, statement_store, completion_store):
    page.set_viewport_size({"width": 1440, "height": 900})
    for store in (statement_store, completion_store):
        page.goto((store.path / "report.html").as_uri())
        for figure in page.locator("figure").all():
            boxes = [svg.bounding_box() for svg in figure.locator("svg:visible").all()]
            assert max(box["x"] + box["width"] for box in boxes) - boxes[0]["x"] > 1140
        scales = page.locator("svg:visible").evaluate_all("images => images.map(svg => svg.getScreenCTM().a)")
        assert max(scales) / min(scales) < 1.01


@pytest.mark.parametrize("vision", ["protanopia", "deuteranopia", "tritanopia"])
def test_chart_colors_are_distinguishable_with_color_blindness(
    vision, page, statement_store, concept_store, completion_store
):
    svg_files = (
        file
        for store in (statement_store, concept_store, completion_store)
        for file in store.path.glob("report/*/*.svg")
    )
    used_colors = {
        color for file in svg_files for color in re.findall(r"(?:fill|stroke): (#\w{6})", file.read_text("utf-8"))
    }
    assert used_colors <= {*COLORS, GRAY, LIGHT_GRAY, "#ffffff"}
    page.set_content("<body style='margin: 0'>" + "".join(SWATCH.format(color) for color in COLORS))

    def read_lab_colors():
        screenshot = page.screenshot(clip={"x": 0, "y": 0, "width": 1, "height": len(COLORS)})
        column = Image.open(io.BytesIO(screenshot)).convert("RGB").convert("LAB")
        return np.array([column.getpixel((0, i)) for i in range(len(COLORS))]) * (100 / 255, 1, 1)

    normal_colors = read_lab_colors()
    page.context.new_cdp_session(page).send("Emulation.setEmulatedVisionDeficiency", {"type": vision})
    emulated_colors = read_lab_colors()
    assert not np.array_equal(normal_colors, emulated_colors)
    assert pdist(emulated_colors).min() > 10  # A CIELAB distance of about 2 is just noticeable.
