"""The page in Chromium, on made-up answers. Its screenshots are left in .tools/screenshots."""

import threading

import msgspec
import pytest
from selenium.webdriver import Keys

from control.dpctl.client import Agent
from control.dpctl.plugin.agents import AbsentAgent
from control.graph_edges import Counts, Edge, End, NodeGraph
from control.lab.traffic import eventually
from tests.harness.browser import serving
from tests.harness.lab.made_up_cluster import MadeUpCluster

MARKUP = '<img src=x onerror="document.title=1">"\'&amp;'


class ScriptedAgent(Agent):
    """Has just these edges, and answers only while `may_answer` is set."""

    def __init__(self, *edges):
        super().__init__()
        self.edges, self.may_answer = list(edges), threading.Event()
        self.may_answer.set()

    def send(self, request, timeout):
        self.may_answer.wait(60)
        edges = [(msgspec.Raw(msgspec.json.encode(edge)), Counts(5, last_seen=1)) for edge in self.edges]
        is_graph = request.startswith(b"graph")
        yield msgspec.json.encode({"result": NodeGraph("n1", 0, edges)} if is_graph else {"error": MARKUP})


def call(client, server, verdict="forwarded", **fields):
    ends = (End(name.partition("/")[0], f"Deployment/{name.partition('/')[2]}") for name in (client, server))
    return Edge(*ends, verdict, "TCP", 80, **fields)


def small_shop():
    denied = call(
        "shop/web", "data/db", "dropped", drop_reason="policy_denied", policy="NetworkPolicy data/db"
    )
    dns = Edge(
        End("shop", "Deployment/web"), End("kube-system", "Deployment/coredns"), "forwarded", "UDP", 53
    )
    return ScriptedAgent(call("shop/web", "shop/cart"), call("shop/cart", "data/db"), denied, dns)


def test_loading_empty_partial_stale_and_failed_states(page):
    agent = ScriptedAgent()
    agent.may_answer.clear()
    agents = {"n1": agent}
    with serving(agents) as server:
        page.open(server.url())
        page.wait_for("#message", "Asking the nodes")
        agent.may_answer.set()
        page.wait_for("#message", "No traffic yet")
        page.keep_screenshot("empty")

        agents |= {"n1": small_shop(), "n2": AbsentAgent("its pod is not running")}
        page.find("#message button").click()
        page.wait_for("#banner", "No answer from n2: its pod is not running")
        assert (page.text("#message"), page.text("#freshness")[:17]) == ("", "From 1 of 2 nodes")
        page.keep_screenshot("partial")

        agents["n1"] = AbsentAgent("it said nothing")
        page.wait_for("#banner", "The map is out of date")
        assert page.on_map("cy.$('.vertex').length") == 3
        page.driver.refresh()
        page.wait_for("#message", "no answer from n1: it said nothing")
        page.keep_screenshot("failed")

        agents["n1"] = small_shop()
        page.find("#message button").click()
        page.wait_for("#summary", "3 workloads")
        page.open(server.url()[:-1])
        page.wait_for("#message", "lacks the right token")
    page.find("#message button").click()
    page.wait_for("#message", "has ended")


def test_it_works_by_keyboard_alone_and_a_link_keeps_the_view(page):
    with serving({"n1": small_shop()}) as server:
        page.open(server.url())
        page.wait_for("#summary", "3 workloads · 3 edges · 1 denied")
        page.press("/", "db", Keys.TAB, Keys.TAB, Keys.SPACE)
        page.wait_for("#summary", "2 edges")
        page.press(Keys.TAB, Keys.TAB)
        before = page.on_map("[cy.zoom(), cy.pan().x]")
        page.press("+", Keys.ARROW_LEFT)
        assert page.on_map("cy.zoom()") > before[0]
        page.press("0")
        assert page.on_map("[cy.zoom(), cy.pan().x]") == pytest.approx(before)

        page.press(*[Keys.TAB] * 4, Keys.ARROW_DOWN)
        assert page.focused().startswith("shop/cart → data/db")
        assert page.on_map("cy.$('edge.near').map((each) => each.source().data('label'))") == ["cart"]
        page.press(Keys.ARROW_UP, Keys.ENTER)
        page.wait_for("#details", "denied by NetworkPolicy data/db")
        link = page.driver.current_url
        page.press(Keys.ESCAPE)
        assert page.focused().startswith("shop/web → data/db")

        page.open(link)
        page.wait_for("#details", "denied by NetworkPolicy data/db")
        assert (
            page.find("[name=search]").get_attribute("value") == "db"
            and page.find("[name=system]").is_selected()
        )


def test_filters_and_clicks_narrow_the_map_and_back_undoes_them(page):
    with serving({"n1": small_shop()}) as server:
        page.open(server.url())
        page.wait_for("#summary", "3 edges")
        page.find("[name=system]").click()
        page.wait_for("#links", "kube-system/coredns")
        page.click_on_map("shop/Deployment/cart")
        page.wait_for("#summary", "3 workloads · 2 edges")
        page.find("[name=problems]").click()
        page.wait_for("#message", "No problems")
        page.driver.back()
        page.driver.back()
        page.wait_for("#summary", "4 edges")
        assert page.complaints() == []


def test_light_and_dark_follow_the_system_unless_chosen(page):
    def colours():
        return page.find("body").value_of_css_property("background-color"), page.on_map(
            "cy.$('.vertex')[0].style('color')"
        )

    with serving({"n1": small_shop()}) as server:
        page.prefer("dark")
        page.open(server.url())
        page.wait_for("#summary", "3 edges")
        dark = colours()
        page.keep_screenshot("dark")
        page.prefer("light")
        eventually(lambda: all(map(str.__ne__, colours(), dark)))
        page.find("[name=theme]").send_keys("Dark")
        assert colours() == dark


def test_names_stay_text_and_nothing_is_fetched_from_elsewhere(page):
    edge = Edge(End(MARKUP, f"Job/{MARKUP}"), End(dns=MARKUP), "dropped", "TCP", 80, "policy_denied", MARKUP)
    with serving({MARKUP: ScriptedAgent(edge), "n2": AbsentAgent(MARKUP)}) as server:
        page.open(server.url())
        page.wait_for("#links", MARKUP)
        page.find("#links button").click()
        for part in ("#details h2", "#details .row", "#trace", "#flows", "#banner"):
            page.wait_for(part, MARKUP)
        assert page.driver.execute_script("return [document.title, document.images.length]") == [
            "Service map",
            1,
        ]
        fetched = page.driver.execute_script(
            "return performance.getEntriesByType('resource').map((each) => each.name)"
        )
        assert {name.split("/")[2] for name in fetched} == {"{}:{}".format(*server.server_address)}
        assert [line for line in page.complaints() if "502" not in line] == []


@pytest.mark.parametrize("namespaces", [6, *(pytest.param(each, marks=pytest.mark.long) for each in (1, 30))])
def test_300_workloads_stay_legible(page, namespaces):
    cluster = MadeUpCluster(nodes=5, workloads=300, namespaces=namespaces, calls=3)
    with serving(cluster.agents) as server:

        def check(name):
            page.keep_screenshot(f"300-in-{namespaces}-{name}")
            smallest, overlaps = page.legibility()
            assert (smallest >= 8, overlaps) == (True, 0), (name, smallest)

        page.open(server.url())
        page.wait_for("#summary", "300 workloads")
        assert page.on_map("cy.$('.vertex').length") == (300 if namespaces == 1 else namespaces)
        assert page.on_map("cy.$('.denied').length") > 0 and page.text("#links .badge") == "denied"
        check("all")
        if namespaces > 1:
            page.click_on_map("/Namespace/team-0")
            eventually(
                lambda: page.on_map("cy.getElementById('in team-0').children().length") == 300 // namespaces
            )
            check("namespace")
        page.click_on_map("team-0/Deployment/service-0")
        page.wait_for("#hint", "Only the edges of team-0/Deployment/service-0")
        check("workload")
        assert page.complaints() == []
