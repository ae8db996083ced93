"""The built-in view in Chromium, through the official AppBridge and its default CSP."""

import json
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.support.app_host import Host, bundle_host
from tests.support.wire import Wire

from .shop import HUGE, LONG, MARKUP, make_shop

pytestmark = pytest.mark.interop

BY_COUNTRY = {"group_by": ["country"], "measures": ["sum(total)", "count()"]}
BY_MONTH = {"group_by": ["month(placed_at)"], "measures": ["sum(total)"]}


@pytest.fixture(scope="module")
def shared_host(chromium):
    """One page for all the tests, each of which gets a new frame."""
    expect.set_options(timeout=30_000)
    page = chromium.new_page(locale="en-US")
    return Host(page, bundle_host())


@pytest.fixture(scope="module")
def shop():
    app, _ = make_shop()
    yield app

    with app.app_context():
        app.extensions["sqlalchemy"].engine.dispose()


@pytest.fixture
def host(shared_host, shop):
    shared_host.reset(Wire(shop, "ann"))
    yield shared_host
    assert shared_host.problems == []


def column(view, number):
    return view.locator(f"tbody td:nth-child({number})").all_text_contents()


def button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def boxes(view, selector):
    script = "all => all.map(each => each.getBoundingClientRect().toJSON())"
    return view.locator(selector).evaluate_all(script)


def overlap(a, b):
    return all(
        max(a[start], b[start]) < min(a[end], b[end])
        for start, end in [("left", "right"), ("top", "bottom")]
    )


def test_table_pages_and_sorts_by_keyboard(host):
    """Each step calls the tool with the model's own filter, and keeps the focus."""
    asked = {"where": {"id": {"lte": 12}}, "columns": ["id", "total"], "limit": 5}
    view = host.show("orders_list", asked)
    status, keyboard = view.locator("#status"), host.page.keyboard
    expect(view.locator("header")).to_have_text("OrdersID ≤ 12")

    button(view, "Next").press("Enter")
    expect(status).to_have_text("Rows 6–10")
    keyboard.press("Enter")
    expect(status).to_have_text("Rows 11–12")
    expect(button(view, "Next")).to_be_disabled()
    keyboard.press("Shift+Tab")
    keyboard.press("Space")
    expect(status).to_have_text("Rows 6–10")
    assert column(view, 1) == ["6", "7", "8", "9", "10"]

    button(view, "Total").press("Enter")
    expect(view.locator("[aria-sort=ascending]")).to_have_text("Total")
    assert column(view, 2)[:3] == ["-49.88", "-12.96", "5.37"]
    keyboard.press("Enter")
    expect(view.locator("[aria-sort=descending]")).to_have_text("Total")
    expect(status).to_have_text("Rows 1–5")
    assert column(view, 1)[0] == "12"
    assert len(host.calls) == 5
    assert host.calls[-1] == ("orders_list", asked | {"sort": ["-total"]})


@pytest.mark.parametrize("sort", ['["-id"]', "-id, total"])
def test_paging_follows_loose_arguments_and_an_offset(host, sort):
    view = host.show("orders_list", {"sort": sort, "limit": "3", "offset": "10"})
    expect(view.locator("[aria-sort=descending]")).to_have_text("ID")
    button(view, "Next").click()
    expect(view.locator("#status")).to_have_text("Rows 14–16")
    assert column(view, 1) == ["87", "86", "85"]


def test_shared_tool_pages_its_collection(host, dispose_engines):
    host.wire = Wire(make_shop(MCP_SHARED_TOOLS=True)[0], "ann")
    view = host.show("collections_list", {"collection": "orders"})
    button(view, "Next").click()
    expect(view.locator("#status")).to_have_text("Rows 21–40")
    expect(view.locator("h1")).to_have_text("Orders")


def test_values_are_shown_as_text(host):
    view = host.show("orders_list", {"limit": 100})
    assert column(view, 6)[:3] == ["—", MARKUP, LONG]
    assert column(view, 7)[0] == str(HUGE)
    assert column(view, 8)[4] == "gift: Yes, via: web, app"
    assert view.locator("main img, main b").count() == 0
    assert button(view, "Tags").count() == 0, "JSON doesn't sort."
    expect(view.locator("footer")).to_have_text("100 rows")
    assert boxes(view, "main")[0]["height"] < 600

    long = view.locator("tbody button").first
    clamped = long.bounding_box()["height"]
    long.press("Enter")
    assert long.bounding_box()["height"] > 3 * clamped


@pytest.mark.parametrize("tool", ["orders_list", "orders_aggregate"])
def test_no_rows(host, tool):
    grouping = BY_MONTH if tool == "orders_aggregate" else {}
    view = host.show(tool, {"where": {"id": 0}} | grouping)
    expect(view.locator("#table")).to_have_text("Nothing matches.")
    assert view.locator("svg, button").count() == 0


def test_error_is_shown_as_text(host):
    view = host.show("orders_list", {"sort": ["<b>x</b>"]})
    expect(view.get_by_role("alert")).to_contain_text("Unknown field '<b>x</b>'")


def test_failed_call_keeps_the_page_and_can_be_tried_again(host, shop):
    view, wire = host.show("orders_list"), host.wire
    host.wire = Wire(shop)  # The user has signed out.
    button(view, "Next").click()
    expect(view.get_by_role("alert")).to_contain_text("The tool is unknown")
    assert column(view, 1)[0] == "1"

    host.wire = wire
    button(view, "Next").click()
    expect(view.locator("#status")).to_have_text("Rows 21–40")
    expect(view.locator("#error")).to_be_hidden()


def test_categories_get_bars_in_proportion(host):
    view = host.show("orders_aggregate", BY_COUNTRY)
    groups = host.wire.value("orders_aggregate", BY_COUNTRY)["groups"]
    totals = [float(each["sum(total)"]) for each in groups]
    labels = view.locator("svg .label").all_text_contents()
    assert labels == [each["country"] or "(none)" for each in groups]

    bars = boxes(view, "svg rect")
    zero, scale = bars[0]["left"], bars[0]["width"] / totals[0]
    ends = [b["left" if t < 0 else "right"] for b, t in zip(bars, totals, strict=True)]
    assert min(totals) < 0
    assert ends == pytest.approx([zero + total * scale for total in totals], abs=0.1)

    button(view.locator("#chart"), "Count").press("Enter")
    expect(view.get_by_role("img", name="Bar chart of count")).to_be_visible()
    button(view.locator("thead"), "Sum of total").click()
    expect(view.locator("svg .label").last).to_have_text("India")
    assert host.calls == [("orders_aggregate", BY_COUNTRY | {"sort": ["-sum(total)"]})]


@pytest.mark.parametrize(
    ("group", "first"),
    [
        ("quarter(placed_at)", "2025-Q1"),
        ("Month( placed_at )", "2025-01"),
        ("week(placed_at)", "2025-W01"),
        ("day(placed_at)", "2025-01-05"),
        ("placed_at", "2025-01-05 00:30:00 UTC"),
    ],
)
def test_dates_get_a_line_in_time_order(host, group, first):
    asked = {"group_by": [group], "sort": [f"-{group}"], "limit": 100}
    view = host.show("orders_aggregate", asked)
    places = [each["left"] for each in boxes(view, "svg circle")]
    assert len(set(places)) == len(column(view, 1))
    assert places == sorted(places)
    view.locator("#plot").focus()
    expect(view.locator("#tip b")).to_have_text(first)
    host.page.keyboard.press("End")
    expect(view.locator("#tip b")).to_have_text(column(view, 1)[0])


def test_readout_stays_inside_a_narrow_view(host):
    host.page.set_viewport_size({"width": 320, "height": 900})
    view = host.show("orders_aggregate", BY_MONTH)
    view.locator("#plot").focus()

    for month in range(2, 9):
        host.page.keyboard.press("ArrowRight")
        expect(view.locator("#tip b")).to_have_text(f"2025-0{month}")
        [tip] = boxes(view, "#tip")
        assert 0 <= tip["left"] < tip["right"] <= 320


def test_chart_says_what_it_leaves_out(host):
    view = host.show("orders_aggregate", {"group_by": ["id"], "limit": 20})
    expect(view.locator("figcaption")).to_contain_text("first 15 groups")
    expect(view.locator("#status")).to_contain_text("There are more.")

    asked = {"group_by": ["month(placed_at)", "country"], "limit": 100}
    view = host.show("orders_aggregate", asked)
    expect(view.locator("figcaption")).to_contain_text("largest 6 of 7 lines")

    groups = [{"year(at)": year, "count()": 1} for year in ("2020", "2023", None)]
    text = json.dumps({"groups": groups, "more": False})
    result = {"content": [{"type": "text", "text": text}]}
    expect(
        host.show("orders_aggregate", result=result).locator("figcaption")
    ).to_have_text(
        "A dotted line crosses periods that have no value in the table."
        " Not drawn: 1 group with no date or value."
    )


def test_totals_need_no_chart(host):
    view = host.show("orders_aggregate", {"measures": ["sum(total)", "avg(total)"]})
    expect(view.locator("dd")).to_have_text(["23,435.95", "234.36"])


@pytest.mark.parametrize(
    "asked",
    [
        BY_COUNTRY,
        BY_MONTH,
        {"group_by": ["note"], "measures": ["sum(serial)"]},
        {"group_by": ["placed_at"], "measures": ["sum(total)"], "limit": 100},
    ],
    ids=["negative", "months", "long", "hundred"],
)
def test_labels_fit_and_never_overlap(host, asked):
    view = host.show("orders_aggregate", asked)

    for width in (320, 900):
        host.page.set_viewport_size({"width": width, "height": 900})
        expect(view.locator("svg")).to_have_attribute("width", str(width - 32))
        labels = boxes(view, "svg text")
        assert view.locator("svg .tick").count() >= 2
        assert all(each["left"] >= 0 and each["right"] <= width for each in labels)
        assert not any(overlap(a, b) for a, b in combinations(labels, 2))
        assert view.locator("main").evaluate("main => main.scrollWidth") == width


@pytest.mark.parametrize("stripped", ["structuredContent", "content"])
def test_either_copy_of_the_result_is_enough(host, stripped):
    result = host.wire.call("orders_list")
    del result[stripped], result["_meta"]
    view = host.show("orders_list", result={"content": []} | result)
    assert len(column(view, 1)) == 20


def test_host_that_passes_on_no_calls_gets_no_dead_buttons(host):
    view = host.show("orders_list", {"columns": ["id"]}, can_call=False)
    assert view.locator("button").count() == 0
    expect(view.locator("#status")).to_have_text("Rows 1–20. There are more.")


def test_nothing_sorts_until_the_filter_is_known(host):
    asked = {"where": {"paid": False}, "columns": ["id"], "limit": 100}
    view = host.mount("orders_list")
    host.send("sendToolResult", host.wire.call("orders_list", asked))
    expect(view.locator("#status")).to_have_text("25 rows")
    assert view.locator("button").count() == 0
    host.send("sendToolInput", {"arguments": asked})
    expect(button(view, "ID")).to_be_visible()


def test_view_follows_the_hosts_theme(host):
    view = host.show("orders_list", theme="dark")
    body = view.locator("body")
    expect(body).to_have_css("background-color", "rgb(27, 28, 31)")
    variables = {"--color-background-primary": "light-dark(#fffff0, #000)"}
    host.send("setHostContext", {"theme": "light", "styles": {"variables": variables}})
    expect(body).to_have_css("background-color", "rgb(255, 255, 240)")


@pytest.mark.parametrize(("limit", "height"), [("maxHeight", 300), ("height", 700)])
def test_height_is_reported_both_ways(host, limit, height):
    """Some hosts read the notification, and some the root element's height."""
    view = host.show("orders_list", containerDimensions={limit: height})
    expect(host.page.locator("iframe")).to_have_css("height", f"{height}px")
    assert view.evaluate("document.documentElement.style.height") == f"{height}px"
    assert boxes(view, "footer")[0]["bottom"] <= height


def test_view_waits_for_the_host_and_answers_it(host):
    view = host.mount("orders_list")
    expect(view.locator("#status")).to_have_text("Loading…")
    assert host.send("request", {"method": "ping"}) == {}
    host.send("sendToolCancelled", {"reason": "The user stopped it."})
    expect(view.locator("#status")).to_have_text("Cancelled.")
    assert host.send("teardownResource", {}) == {}
    assert host.calls == []
