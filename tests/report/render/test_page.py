import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.report.runs import EPOCH, GB, Process, finish, in_step, with_loss
from trainvitals.pipeline.events import FindingEvent, MetricsEvent
from trainvitals.report.read.reader import read_history
from trainvitals.report.render.page.charts import charts
from trainvitals.report.render.page.document import write_page
from trainvitals.report.rules.analysis import analyse

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SPANS = "axis => plots.filter(p => p.chart.axis === axis).map(p => [p.plot.scales.x.min, p.plot.scales.x.max])"  # noqa: E501
COLOURED_PIXELS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((red, at) => at % 4 === 0 && Math.abs(red - data[at + 2]) > 80).length;
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        required = os.environ.get("TRAINVITALS_REQUIRE_TOOLS") == "1"
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a run's page, which must raise no error and ask for no other file."""
    troubles = []

    def open_page(root, **options):
        history = read_history(root, chart_metrics=True)
        path = tmp_path / "report.html"
        write_page(path, analyse(history), history)
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert troubles == []


@pytest.fixture
def starved(tmp_path):
    process = Process(tmp_path).loader(2).batches(900, wait=0.2).gpu(util_pct=30.0).host()
    return with_loss(process).end().save().folder


def charts_of(root):
    history = read_history(root, chart_metrics=True)
    return {chart.title: chart for chart in charts(analyse(history), history)}


def test_the_verdict_comes_first_and_every_chart_is_drawn(visit, starved):
    page = visit(starved)
    expect(page.locator("main > :first-child")).to_contain_text("Input-bound")
    expect(page.locator("#verdict code")).to_have_text("num_workers=6")
    titles = page.locator("figure h2").all_inner_texts()
    assert {"Step time", "Throughput", "GPU utilisation", "Host memory", "loss"} <= set(titles)
    drawn = [canvas.evaluate(COLOURED_PIXELS) > 100 for canvas in page.locator("canvas").all()]
    assert drawn == [True] * len(titles)


def test_dragging_zooms_every_chart_over_time_and_a_double_click_resets_them(visit, starved):
    page = visit(starved, viewport={"width": 1200, "height": 1400})
    whole, steps = page.evaluate(SPANS, "time"), page.evaluate(SPANS, "step")
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 40, steps=3)
    page.mouse.up()
    end = whole[0][1]
    assert page.evaluate(SPANS, "time") == [pytest.approx([end / 4, end / 2], rel=0.05)] * len(
        whole
    )
    assert page.evaluate(SPANS, "step") == steps
    page.locator(".u-over").first.dblclick()
    assert page.evaluate(SPANS, "time") == whole


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(visit, starved):
    page = visit(starved, color_scheme="light", viewport={"width": 380, "height": 700})
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 26)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_users_text_stays_text(visit, tmp_path):
    name = "</script><!--<script><img id=injected src=x> $data & co"
    process = Process(tmp_path / "<b id=injected>", host=name).batches(30).gpu(name=name)
    process.add(MetricsEvent, step=1, values={name: 1.0})
    process.add(FindingEvent, code=name, severity="info", message=name, evidence={name: name})
    page = visit(process.end("failed", error_type="Error", error=name).save().folder)
    expect(page.locator("#injected")).to_have_count(0)
    expect(page.locator("figure h2").last).to_have_text(name)
    expect(page.locator("#post-mortem")).to_contain_text(name)


def test_many_ranks_make_one_chart_and_a_short_table(visit, tmp_path):
    finish(in_step(tmp_path, 128, 16, wait=lambda rank, _: 0.03 * (rank == 77)))
    page = visit(tmp_path)
    expect(page.locator("#ranks tr")).to_have_count(9)
    expect(page.locator("#ranks td").first).to_have_text("77")
    assert len(charts_of(tmp_path)["A step on each rank"].x) == 128


def test_a_run_without_steps_still_has_a_page(visit, tmp_path):
    Process(tmp_path, launcher="node-0").gpu().end().save()
    expect(visit(tmp_path).locator("h1")).to_have_text("Inconclusive")


def test_down_sampling_keeps_single_spikes_where_they_happened(tmp_path):
    process = Process(tmp_path).batches(20_000, wait=lambda s: 9.0 * (s == 7777), other=0.02)
    process.gpu(util_pct=lambda t: 3.0 if t == 1234 else 97.0)
    process.host(memory_used_bytes=lambda t: (60 if t == 999 else 10) * GB)
    for step in range(5000):
        process.add(MetricsEvent, step=step, values={"loss": 1e6 if step == 4321 else 1.0})
    found = charts_of(process.end().save().folder)
    for title, side, spike, place in (
        ("Step time", "high", 9.1, 787),
        ("GPU utilisation", "low", 3, 1234),
        ("Host memory", "high", 60 * GB, 999),
        ("loss", "high", 1e6, 4321),
    ):
        chart = found[title]
        assert len(chart.x) <= 512
        assert chart.x[getattr(chart.lines[0], side).index(spike)] == pytest.approx(place, rel=0.01)


def test_attempts_are_charted_end_to_end_without_the_wait_in_the_queue(tmp_path):
    for attempt in range(2):
        process = Process(tmp_path, attempt=attempt, began=EPOCH + attempt * 1e6)
        process.batches(100, wait=0, compute=1, other=0).end().save()
    assert charts_of(tmp_path)["Throughput"].x[-1] == 200
