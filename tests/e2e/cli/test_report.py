"""The HTML report, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from e2e.cli.hostile import FILE, MODULE, NAME, write_hostile_project
from support.program import WORKLOADS, shardlens, write_targets

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TABS = ("findings", "source", "communication", "memory", "timeline", "shards", "graph")

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_hostile_project(folder)
    decoder = (WORKLOADS / "decoder.py").read_text()
    (folder / "decoder.py").write_text(decoder.replace("Size(2, 256", "Size(5, 256"))
    write_targets(
        folder,
        {
            "decoder": {"script": "decoder.py", "world-size": 4, "args": ["--tp", "2"]},
            NAME: {"script": FILE, "world-size": 2},
        },
    )
    result = shardlens("report", "-o", "report.html", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, report):
    """Fails a test in which the page raised, opened a dialog or loaded anything."""
    page = browser.new_page()
    mishaps = []
    page.on("pageerror", mishaps.append)
    page.on("dialog", lambda dialog: (mishaps.append(dialog), dialog.dismiss()))
    page.on("console", mishaps.append)
    page.on("request", lambda request: request.url != report.as_uri() and mishaps.append(request))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert not mishaps


def open_tab(page, name):
    page.locator("nav").get_by_text(name).click()
    expect(page.locator(f"main > .{name}-tab")).to_be_visible()


def test_the_source_shows_placements(page):
    open_tab(page, "source")
    line = page.locator(".line", has_text="= self.attention_norm(x)")
    expect(line.locator(".hint")).to_have_text("f32[1, 128, 256] S(1)")
    line.get_by_text("normed").hover()
    expect(page.locator("#tooltip")).to_contain_text("local f32[1, 64, 256]")


def test_a_collective_leads_to_its_line(page):
    open_tab(page, "communication")
    page.locator("tr", has_text="blocks.*.attention.out").first.locator("a").click()
    expect(page.locator(".line.wanted")).to_contain_text("self.out(")
    expect(page.locator(".line.wanted")).to_be_in_viewport()


def test_the_memory_plot_has_the_phases_and_answers_the_pointer(page):
    open_tab(page, "memory")
    expect(page.locator(".plot")).to_contain_text("backward")
    page.locator(".plot").hover()
    expect(page.locator("#tooltip")).to_contain_text("activations")


def test_the_timeline_has_compute_and_communication(page):
    open_tab(page, "timeline")
    expect(page.locator("main h2").first).to_contain_text("estimate for h100: ")
    plot = page.locator(".plot").first
    expect(plot).to_contain_text("communication, tp")
    plot.locator("rect").last.hover(force=True)
    expect(page.locator("#tooltip")).to_contain_text("decoder.py:")


def test_a_shard_picture_tells_who_holds_a_slice(page):
    open_tab(page, "shards")
    page.get_by_label("Filter by name").fill("down")
    expect(page.locator(".parameter h3")).to_contain_text(["down.weight"])
    page.locator(".cell", has_text="dp 0, tp 1").hover()
    expect(page.locator("#tooltip")).to_contain_text("dim 1 [384:768]")


def test_the_graph_folds_layers_and_opens_down_to_an_op(page):
    open_tab(page, "graph")
    layers = page.locator(".box.module", has_text="blocks.")
    expect(layers).to_contain_text(["blocks.0 to blocks.4"] * 2)
    expect(layers).to_have_count(2)
    layers.first.click()
    expect(page.locator(".columns h2")).to_have_text(["forward", "backward"])
    page.locator(".box.module", has_text="FeedForward").first.click()
    page.locator(".box.op", has_text="silu").first.click()
    expect(page.locator("aside")).to_contain_text("DTensor(f32[1, 128, 768], S(2))")
    page.go_back()
    expect(page.locator(".crumbs a")).to_have_count(2)


def test_the_users_text_stays_text(page):
    page.get_by_label("Target").select_option(label=NAME)
    shown = {"timeline": "estimate", "findings": "</script><b>*x*</b>", "source": "</script><!--"}
    for tab in TABS:
        open_tab(page, tab)
        expect(page.locator("main")).to_contain_text(
            shown.get(tab, "Peak" if tab == "memory" else MODULE)
        )
        assert page.locator("img, b, main script, header script").count() == 0
    assert NAME in page.title()
