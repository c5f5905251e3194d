"""Other web pages can neither read the map nor make the server act."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from control.dpctl.ui.server import UiServer
from dataplane.errors import DataplaneError
from tests.harness.browser import serving
from tests.harness.lab.made_up_cluster import MadeUpCluster

GRAPH = "/api/graph?since=900"


@pytest.fixture(scope="module")
def server():
    with serving(MadeUpCluster(nodes=2, workloads=4, namespaces=1).agents) as running:
        yield running


def fetch(server, path, method="GET", **headers):
    with closing(HTTPConnection(*server.server_address, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(), response.headers


def test_the_data_takes_the_token_in_a_header_and_a_loopback_host(server):
    token = server.url().partition("#token=")[2]
    right = {"Authorization": f"Bearer {token}"}
    assert server.server_address[0] == "127.0.0.1" and len(token) >= 32
    for host in ("127.0.0.1:1234", "localhost", "[::1]:80"):
        assert json.loads(fetch(server, GRAPH, Host=host, **right)[1])["edges"]
    for headers in (
        {},
        {"Authorization": "Bearer "},
        {"Authorization": "Bearer é"},
        {"Cookie": f"token={token}"},
    ):
        assert fetch(server, f"{GRAPH}&token={token}", **headers)[0] == 401
    for host in ("evil.example", "127.0.0.1.evil.example:80", "localhost.evil.example", ""):
        assert [fetch(server, path, Host=host, **right)[0] for path in ("/", GRAPH)] == [403, 403]
    for method in ("OPTIONS", "POST"):
        status, _, headers = fetch(server, GRAPH, method, Origin="http://evil.example", **right)
        assert (status, headers["Access-Control-Allow-Origin"]) == (501, None)
    assert fetch(server, "/../server.py", **right)[0] == 404
    for path in ("/api/graph", "/api/graph?since=soon", "/api/flows?edge=7", '/api/trace?edge={"source":1}'):
        assert fetch(server, path, **right)[0] == 400


def test_a_port_in_use_is_named(server):
    with pytest.raises(DataplaneError, match=r"--port: cannot listen on 127\.0\.0\.1"):
        UiServer(server.server_address[1], {})


def test_a_page_of_another_origin_gets_nothing_in_a_real_browser(server, page):
    url = server.url()
    with serving({}) as other:
        page.driver.execute_cdp_cmd(
            "Page.setBypassCSP", {"enabled": True}
        )  # as its own author would not set one
        page.open(other.url())
        script = """
            const [url, done] = arguments, [base, token] = url.split('/#token=');
            const read = (options) => fetch(base + '/api/graph?since=900', options)
                .then((answer) => answer.text()).catch(() => '');
            const headers = {Authorization: 'Bearer ' + token};
            Promise.all([read({}), read({mode: 'no-cors'}), read({headers})]).then(done);
        """
        try:
            assert page.driver.execute_async_script(script, url) == [""] * 3
            assert page.driver.execute_async_script(script, other.url())[2].startswith('{"error"')
        finally:
            page.driver.execute_cdp_cmd("Page.setBypassCSP", {"enabled": False})
