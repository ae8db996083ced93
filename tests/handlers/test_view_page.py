"""The built-in view in Chromium, through the official AppBridge and its default CSP."""

from datetime import date
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.support.app_host import Host, bundle_host
from tests.support.wire import Wire

from .shop import HUGE, LONG, MARKUP, make_sales, make_shop

pytestmark = pytest.mark.interop

BY_COUNTRY = {"group_by": ["country"], "measures": ["sum(total)", "count()"]}
BY_MONTH = {"group_by": ["month(placed_at)"], "measures": ["sum(total)"]}
BY_SHOP_AND_YEAR = {"group_by": ["shop", "year(day)"], "measures": ["sum(amount)"]}
SHOPS_BY_YEAR = [
    {"shop": f"Shop {n:02}", "day": date(year, 6, 1), "amount": n}
    for n in range(1, 21)
    for year in (2024, 2025)
]


@pytest.fixture(scope="module")
def shared_host(chromium):
    """One page for all the tests, each of which gets a new frame."""
    expect.set_options(timeout=30_000)
    page = chromium.new_page(locale="en-US", has_touch=True)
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


@pytest.fixture
def sell(host, dispose_engines):
    """Connects the host to an app that has just the given sales."""

    def sell(sales, **config):
        host.wire = Wire(make_sales(sales, **config), "ann")

    return sell


def labels(view):
    return view.locator("svg .label").all_text_contents()


def readouts(view):
    """Step along a line chart, and return what it says of each line in each period."""
    found = {}
    view.locator("#plot").press("Home")

    while (period := view.locator("#tip b").text_content()) not in found:
        script = "all => all.map(p => [...p.childNodes].map(n => n.textContent))"
        found[period] = dict(view.locator("#tip p").evaluate_all(script))
        view.page.keyboard.press("ArrowRight")

    return found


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
    groups.sort(key=lambda each: -float(each["sum(total)"]))
    totals = [float(each["sum(total)"]) for each in groups]
    assert labels(view) == [each["country"] or "(none)" for each in groups]

    bars = boxes(view, "svg rect")
    zero, scale = bars[0]["left"], bars[0]["width"] / totals[0]
    ends = [b["left" if t < 0 else "right"] for b, t in zip(bars, totals, strict=True)]
    assert min(totals) < 0
    assert ends == pytest.approx([zero + total * scale for total in totals], abs=0.1)

    button(view.locator("#chart"), "Count").press("Enter")
    expect(view.get_by_role("img", name="Bar chart of count")).to_be_visible()
    button(view.locator("thead"), "Sum of total").click()
    assert column(view, 1)[-1] == "India"
    assert host.calls == []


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


def test_chart_is_drawn_from_every_page_of_groups(host, sell):
    """The largest shops come last by name."""
    sell(SHOPS_BY_YEAR, MCP_MAX_PAGE_SIZE=15)
    view = host.show("sales_aggregate", BY_SHOP_AND_YEAR)
    assert host.calls == [
        ("sales_aggregate", BY_SHOP_AND_YEAR | {"offset": n}) for n in (15, 30)
    ]
    assert readouts(view)["2025"] == {f"Shop {n}": f"{n}.00" for n in range(15, 21)}
    expect(view.locator("figcaption")).to_have_text("The largest 6 of 20 lines.")
    expect(view.locator("#status")).to_have_text("40 groups")
    assert view.locator("#partial").count() == 0


@pytest.mark.parametrize(
    ("more", "options", "note"),
    [
        ({}, {"can_call": False}, "only the first 15 groups."),
        ({"limit": 3}, {}, "only the first 3 groups."),
        ({"offset": 31}, {}, "only 9 groups, after the first 31."),
    ],
)
def test_chart_of_some_groups_says_so(host, sell, more, options, note):
    """Nor does it draw a zero for a group that is on another page."""
    sell(SHOPS_BY_YEAR, MCP_MAX_PAGE_SIZE=15)
    view = host.show("sales_aggregate", BY_SHOP_AND_YEAR | more, **options)
    expect(view.locator("#chart #partial")).to_have_text(f"Partial: {note}")
    values = [value for each in readouts(view).values() for value in each.values()]
    assert values.count("—") == 1 and "0" not in values
    assert host.calls == []


def test_fetching_is_bounded_and_the_user_can_go_on(host, sell):
    sell(SHOPS_BY_YEAR[:23], MCP_MAX_PAGE_SIZE=1)
    view = host.show("sales_aggregate", BY_SHOP_AND_YEAR)
    expect(view.locator("#partial")).to_contain_text("the first 21 groups")
    button(view, "Load more").click()
    expect(view.locator("#status")).to_have_text("23 groups")
    assert view.locator("#partial").count() == 0


def test_pages_that_have_shifted_are_not_joined(host, sell):
    sell(SHOPS_BY_YEAR, MCP_MAX_PAGE_SIZE=15)
    first = host.wire.call("sales_aggregate", BY_SHOP_AND_YEAR)
    sell([{"shop": "A new one"}, *SHOPS_BY_YEAR], MCP_MAX_PAGE_SIZE=15)
    view = host.show("sales_aggregate", BY_SHOP_AND_YEAR, result=first)
    expect(view.get_by_role("alert")).to_contain_text("The data has changed")
    expect(view.locator("#partial")).to_contain_text("the first 15 groups")


@pytest.mark.parametrize(
    ("more", "march"),
    [
        ({"measures": ["sum(amount)"]}, "0"),
        ({"measures": ["count()"]}, "0"),
        ({"measures": ["count()"], "limit": 3}, "0"),
        ({"measures": ["avg(amount)"]}, "—"),
        ({"measures": ["max(amount)"]}, "—"),
        ({"measures": ["count()"], "having": {"count()": {"gt": 0}}}, "—"),
        ({"measures": ["count()"], "limit": 3, "sort": ["-count()"]}, "—"),
    ],
)
def test_empty_period_is_zero_only_where_that_is_known(host, sell, more, march):
    sell([{"day": date(2025, month, 1), "amount": 9} for month in (1, 2, 4, 5)])
    view = host.show("sales_aggregate", {"group_by": ["month(day)"]} | more)
    assert [*readouts(view)["2025-03"].values()] == [march]
    path = view.locator(".series").get_attribute("d")
    zero = view.locator("line.zero").first.get_attribute("y1")
    assert (path.count("M"), f",{zero}L" in path) == (
        (1, True) if march == "0" else (2, False)
    )


@pytest.mark.parametrize(
    ("group", "last", "names"),
    [
        ("day", date(2021, 1, 1), ["2020-12-30", "2020-12-31", "2021-01-01"]),
        ("week(day)", date(2021, 1, 11), ["2020-W53", "2021-W01", "2021-W02"]),
        ("month(day)", date(2021, 2, 1), ["2020-12", "2021-01", "2021-02"]),
        ("quarter(day)", date(2021, 4, 1), ["2020-Q4", "2021-Q1", "2021-Q2"]),
        ("year(day)", date(2022, 1, 1), ["2020", "2021", "2022"]),
    ],
)
def test_every_period_has_its_place(host, sell, group, last, names):
    sell([{"day": date(2020, 12, 30)}, {"day": last}, {"day": None}])
    view = host.show("sales_aggregate", {"group_by": [group]})
    assert readouts(view) == {
        name: {"Count": count} for name, count in zip(names, "101", strict=True)
    }
    expect(view.locator("figcaption")).to_have_text("Not drawn: 1 group with no date.")


@pytest.mark.parametrize("periods", [("year", "month"), ("month", "year")])
def test_month_and_year_of_one_date_make_one_line(host, sell, periods):
    sell([{"day": date(2024, 12, 1)}, *[{"day": date(2025, 1, 1)}] * 2])
    view = host.show("sales_aggregate", {"group_by": [f"{p}(day)" for p in periods]})
    assert readouts(view) == {"2024-12": {"Count": "1"}, "2025-01": {"Count": "2"}}


def test_groups_that_would_be_stray_dots_get_bars(host, sell):
    sell(SHOPS_BY_YEAR[:4:3])
    view = host.show("sales_aggregate", BY_SHOP_AND_YEAR | {"measures": "avg(amount)"})
    assert labels(view) == ["Shop 02 · 2025", "Shop 01 · 2024"]


def test_bars_are_for_the_largest_groups(host, sell):
    """Unless the agent asked for the smallest. A large loss is large too."""
    sell([*SHOPS_BY_YEAR, {"shop": "Lossy", "amount": -99}])
    asked = {"group_by": ["shop"], "measures": ["sum(amount)"]}
    view = host.show("sales_aggregate", asked)
    assert labels(view) == [*(f"Shop {n:02}" for n in range(20, 6, -1)), "Lossy"]
    expect(view.locator("figcaption")).to_contain_text("The largest 15 of 21 groups.")

    view = host.show("sales_aggregate", asked | {"sort": ["sum(amount)"], "limit": 2})
    assert labels(view) == ["Lossy", "Shop 01"]
    expect(view.locator("figcaption")).to_contain_text("The smallest 2. There are more")


def test_long_labels_can_be_told_apart_or_get_no_chart(host, sell):
    host.page.set_viewport_size({"width": 340, "height": 900})
    name = "The Royal Philharmonic Orchestra and Chorus"
    sell([{"shop": name, "item": f"{name}, part {n}"} for n in (1, 2)])
    view = host.show("sales_aggregate", {"group_by": ["shop", "item"]})
    assert [label[-6:] for label in labels(view)[1::2]] == ["part 1", "part 2"]

    sell([{"shop": f"{name} {n} {name}"} for n in (1, 2)])
    view = host.show("sales_aggregate", {"group_by": ["shop"]})
    assert view.locator("svg").count() == 0
    assert len(column(view, 1)) == 2


@pytest.mark.parametrize(
    ("tool", "asked"),
    [
        ("sales_list", {"columns": ["shop", "amount"], "sort": ["-amount"]}),
        (
            "sales_aggregate",
            {"group_by": ["shop"], "measures": ["sum(amount)"], "sort": "-sum(amount)"},
        ),
    ],
)
def test_header_reorders_a_ranking_and_keeps_its_rows(host, sell, tool, asked):
    amounts = {"a": 1, "b": 10, "c": 100, "d": 9, "e": 2}
    sell([{"shop": shop, "amount": amount} for shop, amount in amounts.items()])
    view = host.show(tool, asked | {"limit": 3})
    button(view, "Shop").click()
    assert column(view, 1) == ["b", "c", "d"]
    # A measure starts with its largest value.
    view.locator("#sort-1").click(click_count=1 if tool == "sales_list" else 2)
    assert column(view, 2) == ["9.00", "10.00", "100.00"]
    expect(view.locator("#filters")).to_contain_text("amount, descending")
    assert host.calls == []


def test_choices_sort_in_their_own_order_with_empty_ones_last(host, sell):
    sell([{"size": size} for size in (None, "large", "small", "medium")])
    view = host.show("sales_aggregate", {"group_by": ["size"]})
    button(view, "Size").dblclick()
    assert column(view, 1) == ["large", "medium", "small", "—"]


def test_values_are_shown_as_the_tool_gave_them(host, sell):
    """Text is never taken for a number or a date, and a number never wraps."""
    host.page.set_viewport_size({"width": 340, "height": 900})
    moment = "2025-01-01T00:00:00Z"
    sale = {"shop": "00192", "item": moment, "year": 1897, "amount": 117386255350}
    sell([sale, {"shop": "1.5", "item": "2024-01-01T00:00:00Z"}])
    measures = ["min(shop)", "max(item)", "max(year)", "avg(year)", "sum(amount)"]
    view = host.show("sales_aggregate", {"measures": measures})
    expect(view.locator("dd")).to_have_text(
        ["00192", moment, "1897", "1897.00", "117,386,255,350.00"]
    )
    assert view.locator("dd").last.evaluate(
        "dd => dd.scrollWidth <= dd.clientWidth && dd.clientHeight < 40"
    )

    view = host.show("sales_aggregate", {"group_by": "item", "measures": "min(shop)"})
    assert view.locator("svg").count() == 0
    view = host.show("sales_aggregate", {"group_by": "item"})
    expect(view.get_by_role("img", name="Bar chart")).to_be_visible()


@pytest.mark.parametrize(
    ("tool", "asked"),
    [
        ("orders_list", {"limit": 5}),
        ("orders_aggregate", BY_COUNTRY | {"group_by": ["note", "placed_at"]}),
    ],
)
def test_narrow_view_has_every_value_in_sight(host, tool, asked):
    host.page.set_viewport_size({"width": 340, "height": 900})
    view = host.show(tool, asked)
    assert all(0 < each["left"] < each["right"] < 340 for each in boxes(view, "td"))


def test_every_tap_on_a_line_has_a_readout(host):
    view = host.show("orders_aggregate", BY_MONTH)

    for x, month in [(40, "2025-01"), (680, "2025-12"), (680, "2025-12")]:
        view.locator("#plot").tap(position={"x": x, "y": 100})
        expect(view.locator("#tip b")).to_have_text(month)


def test_relations_open_as_tables(host, sell):
    sell([{"buyer_id": 2, "shop": shop} for shop in "abc"], MCP_MAX_PAGE_SIZE=2)
    view = host.show("buyers_list", {"columns": ["id"], "with": ["sales"]})
    assert view.locator("th").all_text_contents() == ["ID", "Sales"]
    assert column(view, 2) == ["None", "The first 2 rows"]
    button(view, "The first 2 rows").click()
    assert column(view.locator(".related table"), 2) == ["a", "b"]
    button(view, "The first 2 rows").click()
    assert view.locator(".related").count() == 0

    view = host.show("sales_list", {"columns": ["id"], "with": ["buyer"]})
    view.locator("tbody button").first.click()
    expect(view.locator(".related table td")).to_have_text(["2", MARKUP])
    assert view.locator("main img, main b").count() == 0


def test_charts_show_markup_as_text(host, sell):
    sell([{"shop": MARKUP, "day": date(2025, 1, day)} for day in (1, 2)])
    view = host.show("sales_aggregate", {"group_by": ["shop"]})
    assert labels(view) == [MARKUP]
    view = host.show("sales_aggregate", {"group_by": ["shop", "day"]})
    assert readouts(view)["2025-01-02"] == {MARKUP: "1"}
    assert view.locator("main img").count() == 0


def test_unanswered_call_frees_the_page_and_may_still_be_answered(host):
    view = host.show("orders_list")
    view.evaluate(
        """() => {
          const wait = setTimeout;
          setTimeout = (run, delay, ...rest) => wait(run, 0, ...rest);
        }"""
    )
    host.page.evaluate(
        """() => {
          const call = callTool, held = new Promise((go) => window.answer = go);
          callTool = (params) => held.then(() => (callTool = call)(params));
        }"""
    )
    button(view, "Next").click()
    expect(view.get_by_role("alert")).to_contain_text("no answer yet")
    expect(view.locator("tbody")).to_have_css("opacity", "1")
    host.page.evaluate("answer()")
    expect(view.locator("#status")).to_have_text("Rows 21–40")
    expect(view.locator("#error")).to_be_hidden()


def test_result_without_its_description_is_fetched_again_or_only_listed(host):
    result = host.wire.call("orders_aggregate", BY_COUNTRY)
    del result["_meta"]
    view = host.show("orders_aggregate", BY_COUNTRY, result=result, can_call=False)
    assert len(column(view, 1)) == 7
    assert view.locator("svg").count() == 0

    view = host.show("orders_aggregate", BY_COUNTRY, result=result)
    assert len(labels(view)) == 7
    assert host.calls == [("orders_aggregate", BY_COUNTRY)]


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
