"""The report's page and the dashboard in a real browser, with no network."""

import random
import shutil
from dataclasses import replace

import pytest
from synthetic_runs import (
    MACHINE,
    PARTS,
    bench_line,
    record,
    result,
    search,
    write_history,
    write_log,
    write_run,
)

from tunecli.cli import main

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

MARKUP = "</script><script>throw 1</script><img src=x><a href='x'>%{y}</a>"
FITS = "document.documentElement.scrollWidth <= innerWidth"
PHONE = {"width": 375, "height": 700}
# The texts of the figures that are hidden, wider than their cells or beyond their card's edge.
CUT = """() => [...document.querySelectorAll("td.number, summary .number")].filter((cell) => {
  const [box, card] = [cell, cell.closest(".card")].map((part) => part.getBoundingClientRect());
  const whole = box.width && cell.scrollWidth <= cell.clientWidth + 1 && box.right <= card.right;
  return cell.textContent && !whole;
}).map((cell) => cell.textContent)"""
OVERLAPPING = """(labels) => {
  const boxes = labels.map((label) => label.getBoundingClientRect()).filter((box) => box.width);
  const meet = (a, b) => a.left < b.right && b.left < a.right
    && a.top < b.bottom && b.top < a.bottom;
  return boxes.some((a) => boxes.some((b) => a !== b && meet(a, b)));
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )


@pytest.fixture
def page(browser, tmp_path):
    """A test fails if its page raises an error or asks for anything but the site's own files."""
    opened, problems = browser.new_page(offline=True), []
    opened.on("pageerror", lambda error: problems.append(error))
    opened.on("console", lambda message: message.type == "error" and problems.append(message.text))
    opened.on("request", lambda r: r.url.startswith(tmp_path.as_uri()) or problems.append(r.url))
    yield opened
    opened.close()
    assert not problems


def open_report(page, folder, *lines):
    log = write_log(folder / "log", *lines)
    main(["report", str(log), "--out", str(folder / "r.html")], standalone_mode=False)
    page.goto((folder / "r.html").as_uri())


def open_dashboard(page, folder, *options):
    site = ["--out", str(folder / "site"), "--commit-url", "https://example.com/commit"]
    main(["dashboard", str(folder / "history"), *site, *options], standalone_mode=False)
    page.goto((folder / "site/index.html").as_uri())


def test_the_reports_plots_and_odd_names(page, tmp_path):
    odd = [record(n + 1.0, name="odd", template=MARKUP, config={MARKUP: n % 3}) for n in range(9)]
    failed = record(status="crash", machine=replace(MACHINE, model=MARKUP))
    open_report(page, tmp_path, *search(MARKUP, 40, random.Random(0)), *odd, failed)
    first, second = page.locator(".machine").all()
    expect(first.locator(".js-plotly-plot")).to_have_count(5)
    expect(second.locator(".chart.empty")).to_have_count(5)
    assert first.locator("td").first.text_content() == MARKUP
    expect(first.locator(".roofline .textpoint").first).to_contain_text("</script>")
    first.locator("select").select_option("odd")
    expect(first.locator(".knobs .legendtext")).to_have_text(MARKUP)
    assert page.locator("main a, main img").count() == 0


def test_the_reports_tables_sort_and_cut_nothing(page, tmp_path):
    times = {"n" * 98: 0.171, "large": 1200.0, "middle": 90.0}
    times |= {f"alike.{number}": 2 + number / 100 for number in range(20)}
    trials = [record(ms, name=name) for name, ms in times.items()]
    lucky = [record(1 + n % 2, name="tuned", config={"rows": n % 2, "n": n}) for n in range(9)]
    winner = record(1.5, "best", "tuned", config={"rows": 1, "n": 1}, rivals=("x86.direct",))
    model = bench_line(result("net", 10, op="model", parts=PARTS))
    open_report(page, tmp_path, *trials, *lucky, winner, model)
    table = page.locator("h3:text('Where the time goes') + table")
    names = table.locator("tbody td:first-child")
    assert names.all_text_contents()[:2] == ["large", "middle"]
    expect(table.locator("tfoot")).to_contain_text("1,334")
    expect(page.locator("h3:text('net: time by operator') + table")).to_contain_text("TopK")
    page.select_option("select", "tuned")
    expect(page.locator(".knobs .ytick")).to_contain_text(["rows = 1"])
    for size in page.viewport_size, {"width": 700, "height": 700}, PHONE:
        page.set_viewport_size(size)
        page.wait_for_function(FITS)
        assert page.evaluate(CUT) == []
        assert not page.locator(".roofline .textpoint").evaluate_all(OVERLAPPING)
        table.get_by_role("button", name="Workload").click()
        assert names.all_text_contents()[1:3] == ["alike.1", "alike.2"]
        table.get_by_role("button", name="Best ms").click()
        assert names.all_text_contents()[:3] == ["large", "middle", "net"]
        table.get_by_role("button", name="Best ms").click()
        assert names.first.text_content() == "n" * 98


def test_the_dashboards_rows_and_odd_names(page, tmp_path):
    history = write_history(tmp_path / "history", 40, [MARKUP, "calm", "still"])
    broken = [result("broken", None, message=MARKUP)]
    write_run(history / "other.json", broken, machine={"model": MARKUP}, time="2026-10-30T00:00")
    open_dashboard(page, tmp_path, "--title", MARKUP)
    rows = page.locator("summary:visible")
    expect(rows).to_contain_text(["broken", MARKUP, "calm", "still"])
    expect(page.locator("#message")).to_have_text(MARKUP)
    rows.nth(1).click(position={"x": 5, "y": 5})
    expect(page.locator("#trend .point")).to_have_count(40)
    expect(page.locator("#peers .legendtext")).to_have_count(3)
    expect(page.locator("#steps")).to_contain_text("rows 4 → 6")
    link = page.locator("#steps a").last
    commit = link.text_content()
    assert link.get_attribute("href").startswith(f"https://example.com/commit/{commit}")
    expect(page.locator("#trend .annotation")).to_contain_text(commit)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("byId('trend').layout?.paper_bgcolor === '#181d25'")
    page.set_viewport_size(PHONE)
    page.wait_for_function(FITS)
    assert page.evaluate(CUT) == []
    for search_for, count in ("STI conv3d", 1), ("winograd", 3), ("slower", 1), ("rows", 0):
        page.fill("#filter", search_for)
        expect(rows).to_have_count(count)
    page.fill("#filter", "calm")
    page.select_option("#machine", index=1)
    expect(page.locator("#none")).to_be_visible()


def test_the_address_holds_the_dashboards_view(page, tmp_path):
    write_history(tmp_path / "history", 16, [f"layer{number}" for number in range(50)])
    open_dashboard(page, tmp_path)
    rows, opened = page.locator("summary:visible"), page.locator("details[open]")
    page.click("button.steady")
    page.locator("#filter").press_sequentially("layer4")
    filtered = rows.all_text_contents()
    for name in "layer41", "layer44":
        page.click(f"[data-name={name}] .name")
    plot = page.locator("#trend .nsewdrag").bounding_box()
    page.mouse.move(plot["x"] + 200, plot["y"] + 50)
    page.mouse.down()
    page.mouse.move(plot["x"] + 230, plot["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_url("**runs=*")
    zoomed = page.locator("#trend .xtick").all_text_contents()
    assert zoomed
    page.reload()
    expect(opened).to_have_attribute("data-name", "layer44")
    expect(page.locator("#trend .xtick")).to_have_text(zoomed)
    expect(page.locator("#filter")).to_have_value("layer4")
    assert rows.all_text_contents() == filtered
    page.go_back()  # from the zoom
    page.go_back()
    expect(opened).to_have_attribute("data-name", "layer41")
    page.go_back()
    page.go_back()  # the whole search is one step
    expect(page.locator("#filter")).to_have_value("")
    page.go_back()
    expect(rows).to_have_count(50)
    for size in page.viewport_size, PHONE:
        page.set_viewport_size(size)
        for number in 20, 24, 49, 3:
            rows.nth(number).click(position={"x": 5, "y": 5})
            expect(opened.locator("summary")).to_be_in_viewport(ratio=0.95)
            expect(page.locator("#trend")).to_be_in_viewport(ratio=0.95)
    page.goto(page.url.partition("#")[0] + "#name=layer")
    expect(page.locator("#notice")).to_contain_text("No workload is named")
    expect(opened).to_have_count(0)
