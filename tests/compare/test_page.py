"""The HTML report, in a real browser."""

import copy
import shutil

import pytest
from playwright.sync_api import sync_playwright

import moe_fuse
from tests.compare import samples

HOSTILE = """"'></title></style></code><script>window.ran=1</script><img src=x onerror="window.ran=1">{{7*7}} 专家"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs Debian's chromium package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result's page. Its own content policy is off, so that only the escaping protects it."""
    page, complaints, requests = browser.new_page(bypass_csp=True, offline=True), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    path = tmp_path / "report.html"

    def opened(result):
        path.write_text(moe_fuse.html_report(result), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert complaints == []
    assert set(requests) == {path.as_uri()}, "the page is not self-contained"


def test_a_pass_shows_the_verdict_first_then_sizes_and_blocks(pair, show):
    result = moe_fuse.diff(*pair)
    page = show(result)
    assert page.inner_text("body").startswith("PASS")
    assert f"{result['original']['nodes']} → {result['fused']['nodes']}" in page.inner_text("#totals")
    assert "kB →" in page.inner_text("#totals")
    assert page.locator("#blocks tbody tr").count() == 3
    assert page.locator("td.unreached").count() == 0


def test_a_failing_block_stands_above_the_tolerance_line_and_links_to_its_row(pair, show, tmp_path):
    page = show(moe_fuse.diff(*samples.with_changed_expert(pair, tmp_path, layer=1, expert=2)))
    assert page.inner_text("h1") == "FAIL"
    assert page.inner_text(".lead").startswith("Block 1 ")
    limit = page.locator(".tolerance").first.bounding_box()["y"]
    assert [dot.bounding_box()["y"] < limit - 20 for dot in page.locator(".own").all()] == [False, True, False]
    assert page.get_attribute("td.suspect", "title").startswith("Expert 2:")
    page.click(".own.fail")
    assert "FAIL" in page.inner_text("tr:target")


def test_the_heat_map_holds_the_counts_and_marks_unreached_experts(pair, show):
    result = moe_fuse.diff(*pair, tokens=4)
    counts = [count for block in result["blocks"] for count in block["measured"]["tokens_per_expert"]]
    cells = show(result).locator(".heat td")
    assert cells.all_inner_texts() == list(map(str, counts))
    hatched = cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundImage != 'none')")
    assert hatched == [count == 0 for count in counts]
    assert any(hatched)


def test_hostile_names_stay_text(pair, show, tmp_path):
    original = tmp_path / "<img src=x onerror=window.ran=1>.onnx"
    with samples.editing(pair.original, original) as model:
        model.graph.output[0].name = model.graph.node[-1].output[0] = HOSTILE
        for node in model.graph.node:
            node.name += HOSTILE + "\N{RIGHT-TO-LEFT OVERRIDE}"
    result = moe_fuse.diff(*samples.fuse(original, tmp_path), tolerance=0)
    result["blocks"].append({"report": {**result["blocks"][0]["report"], "status": "declined"}, "measured": None})
    result["blocks"][-1]["report"].update(reason=HOSTILE, notes=[HOSTILE], description=HOSTILE)
    result["notes"], result["fused"]["path"] = [HOSTILE], str(original)
    page = show(result)
    assert page.evaluate("window.ran") is None
    assert page.locator("script, img").count() == 0
    assert page.title() == f"FAIL: {original.name}"
    for place in (".lead", "#notes", "#outputs", "#block-0", "#block-3 .hint", "#block-3 .remark"):
        assert HOSTILE in page.inner_text(place)
    assert "\\u202e" in page.inner_text("#block-0")
    assert "declined" in page.inner_text("#block-3")


def test_a_large_model_fits_a_phone(pair, show):
    result = moe_fuse.diff(*pair)
    block = copy.deepcopy(result["blocks"][0])
    block["measured"]["tokens_per_expert"], block["report"]["node"] = list(range(128)), "long_name" * 30
    page = show(result | {"blocks": [block] * 48, "outputs": result["outputs"] * 97})
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert page.locator(".heat td").count() == 48 * 128
    assert page.inner_text("summary") == "91 more outputs, none worse"


def test_a_result_without_blocks_has_no_empty_charts(pair, show):
    page = show(moe_fuse.diff(*pair) | {"blocks": []})
    assert page.locator("h2").all_inner_texts() == ["Nodes", "Size", "Outputs"]
