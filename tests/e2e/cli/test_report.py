"""The HTML report, in Chromium."""

import re
import shutil
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from e2e.cli.hostile import FILE, MODULE, NAME, write_hostile_project
from support.program import WORKLOADS, shardlens, write_targets

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
SCRIPTS = Path(__file__).parent / "scripts"
TABS = ("findings", "source", "communication", "memory", "timeline", "shards", "graph")

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_hostile_project(folder)
    decoder = (WORKLOADS / "decoder.py").read_text()
    (folder / "decoder.py").write_text(decoder.replace("Size(2, 256", "Size(5, 256"))
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    write_targets(
        folder,
        {
            "decoder": {"script": "decoder.py", "world-size": 4, "args": ["--tp", "2"]},
            NAME: {"script": FILE, "world-size": 2},
            "stages.py": {"world-size": 64},
            "flat.py": {"world-size": 64},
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


def choose_target(page, name):
    page.get_by_label("Target").select_option(label=name)
    expect(page).to_have_url(re.compile("target=" + re.escape(name)))


def size_of(text):
    number, unit = text.split()
    return float(number) * 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)


def test_the_source_shows_placements(page):
    open_tab(page, "source")
    line = page.locator(".line", has_text="= self.attention_norm(x)")
    expect(line.locator(".hint")).to_have_text("f32[1, 128, 256] S(1)")
    line.get_by_text("normed").hover()
    expect(page.locator("#tooltip")).to_contain_text("local f32[1, 64, 256]")


def test_a_collective_leads_to_its_line(page):
    open_tab(page, "communication")
    row = page.locator(".lines tr", has_text="blocks.*.attention.out").first
    row.locator("xpath=preceding-sibling::tr[.//a][1]").locator("a").click()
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


def test_a_pipeline_is_headed_by_its_worst_stage_and_every_rank_can_be_shown(page):
    choose_target(page, "stages.py")
    peak = page.locator(".figure", has_text="peak memory")
    expect(peak).to_contain_text("rank 32 (stage 1), the highest")
    first, last = (
        row.locator("td").all_inner_texts() for row in page.locator(".stages tbody tr").all()
    )
    assert (first[0][:7], last[0][:7]) == ("stage 0", "stage 1")
    assert last[2].strip() == peak.locator("strong").inner_text()
    assert size_of(last[2]) > 100 * size_of(first[2])
    # Two matrices of 64 by 256 or by 2**20 floats, over 32 ranks.
    assert size_of(first[5]) >= 4096
    assert size_of(last[5]) >= 2**24

    peak.click()
    expect(page.locator("main")).to_contain_text(
        "Live tensors on rank 32 (stage 1, pp=1 dp=0 tp=0)"
    )
    ranks = page.get_by_label("Rank", exact=True)
    expect(ranks.locator("option").last).to_have_text("rank 63 (stage 1, pp=1 dp=7 tp=3)")
    open_tab(page, "source")
    expect(page.locator(".line", has_text="target=batch").locator(".traffic")).to_be_visible()
    ranks.select_option(index=0)
    expect(page.locator(".line", has_text="target=batch").locator(".traffic")).to_have_count(0)


def test_every_tab_says_that_a_run_crashed(page):
    expect(page.locator(".banner")).to_have_count(0)
    page.get_by_label("Target").select_option(label=NAME)
    expect(page.locator(".figure").first).to_contain_text("Stopped early")
    for tab in TABS:
        open_tab(page, tab)
        banner = page.locator(".banner").first
        expect(banner).to_contain_text("This run stopped early on ranks 0")
        expect(banner).to_contain_text("ValueError")


def test_any_of_64_ranks_can_be_looked_up(page):
    choose_target(page, "stages.py")
    open_tab(page, "shards")
    page.get_by_label("Look up a rank").fill("45")
    down = page.locator(".parameter", has_text="down.weight")
    expect(down.locator(".holding")).to_contain_text("Rank 45 holds [24:32, 262144:524288], 8 MiB")
    expect(down.locator(".own")).to_contain_text("45")
    page.get_by_label("Look up a rank").fill("64")
    expect(page.locator(".empty")).to_have_text("The ranks are 0 to 63.")

    choose_target(page, "flat.py")
    cells = page.locator(".parameter", has_text="Embedding").locator(".cell")
    expect(cells).to_have_count(64)
    assert sorted(map(int, cells.all_text_contents())) == list(range(64))


def test_the_parameters_of_fsdp1_are_sharded(page):
    choose_target(page, "flat.py")
    open_tab(page, "shards")
    page.get_by_label("Look up a rank").fill("17")
    # 512 and 1,536 elements, end to end, in shards of 32.
    expect(page.locator(".parameter", has_text="flat shards on").locator(".holding")).to_have_text(
        ["Rank 17 holds nothing of its 2 KiB", "Rank 17 holds flatten()[32:64], 128 B of 6 KiB"]
    )
    expect(page.locator("main")).not_to_contain_text("_flat_param")


def test_a_hang_has_a_lane_for_each_rank(page):
    choose_target(page, "flat.py")
    expect(page.locator(".lane strong")).to_have_text(["rank 0", "rank 63"])
    expect(page.locator(".call.waits")).to_contain_text(["in barrier on", "in all_reduce on"])
    page.locator(".call.waits a").last.click()
    expect(page.locator(".line.wanted")).to_contain_text("dist.all_reduce(")
    expect(page.get_by_label("Rank", exact=True)).to_have_value("rank 63")


def test_lines_are_totalled_in_bytes_moved_and_filtered_by_a_modules_real_name(page):
    open_tab(page, "communication")
    page.get_by_label("Filter by module").fill("_orig_mod.blocks.3.attention.out")
    # On two ranks, a call moves half of its 128 KiB.
    total, *calls = (
        row.locator("td").all_inner_texts() for row in page.locator(".lines tbody tr").all()
    )
    assert total[-3:] == ["2", "", "128 KiB"]
    assert [[row[0], *row[-3:]] for row in calls] == [
        ["blocks.3.attention.out", "1", "128 KiB", "64 KiB"]
    ] * 2
    page.locator(".lines a").click()
    expect(page.locator(".line.wanted .traffic")).to_contain_text("10 collectives, 640 KiB moved")
    page.go_back()
    expect(page.locator(".lines tbody tr")).to_have_count(3)

    open_tab(page, "shards")
    page.get_by_label("Filter by name").fill("blocks.3.attention.out")
    expect(page.locator(".parameter h3 code")).to_have_text(["out.weight"])
    page.get_by_label("Filter by name").fill("blocks.5.attention.out")
    expect(page.locator(".parameter")).to_have_count(0)


def test_the_graph_keeps_its_place_and_is_addressed_by_name(page):
    page.set_viewport_size({"width": 1200, "height": 500})
    open_tab(page, "graph")
    page.locator(".box.module", has_text="blocks.").first.click()
    page.get_by_label("Zoom").fill("120")
    box = page.locator(".box.module", has_text="FeedForward").first
    box.scroll_into_view_if_needed()
    position = "document.querySelector('.stage > .scroll').scrollTop"
    before = page.evaluate(position)
    assert before > 0
    box.click()
    expect(page).to_have_url(re.compile("target=decoder&.*&module=blocks.0.feed_forward$"))
    page.locator(".crumbs a", has_text=re.compile("^blocks.0$")).click()
    expect(page.get_by_label("Zoom")).to_have_value("120")
    assert page.evaluate(position) == before
    expect(page.locator(".visited").first).to_contain_text("FeedForward")


def test_the_graph_of_many_micro_batches_reaches_the_backward_pass(page):
    choose_target(page, "stages.py")
    open_tab(page, "graph")
    page.locator(".box.module", has_text="stage=0").first.click()
    headings = page.locator(".columns h2")
    expect(headings.filter(has_text="backward").first).to_be_attached()
    runs = [
        int(text.partition("\N{MULTIPLICATION SIGN}")[2] or 1)
        for text in headings.all_text_contents()
    ]
    assert sum(runs) >= 16
    expect(page.locator(".toolbar")).not_to_contain_text("not shown")


@pytest.mark.slow
def test_the_report_of_405b_opens_in_under_two_seconds(browser, tmp_path):
    script = shutil.copy(WORKLOADS / "decoder.py", tmp_path)
    size = ["--world-size", 16384, "--", "--size", "405b", "--tp", 8]
    result = shardlens("report", script, "-o", "report.html", *size, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for tab in TABS:
        page = browser.new_page()
        start = time.monotonic()
        page.goto(f"{(tmp_path / 'report.html').as_uri()}#tab={tab}")
        expect(page.locator(f"main > .{tab}-tab")).to_be_visible()
        assert time.monotonic() - start < 2, tab
        page.close()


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
