"""What a real API server cannot be made to do on demand, and what needs no server."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from control.model.objects import KINDS
from control.sources.api.errors import error_from_status as error_from
from control.sources.api.source import ApiSource
from control.sources.api.timing import ApiSettings, Backoff
from control.sources.resources import RESOURCES
from dataplane.errors import DataplaneError
from tests.harness.sources.recorder import eventually, recording

QUICK = ApiSettings(first_pause=0.01, longest_pause=0.05)
GONE = {"kind": "Status", "code": 410, "message": "too old"}


def kubeconfig_for(server, user=None):
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
        "clusters": [{"name": "k", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": user or {"token": "secret"}}],
    }


def page(*names, version="1", next_page=""):
    items = [{"metadata": {"namespace": "default", "name": name}} for name in names]
    return 200, json.dumps({"metadata": {"resourceVersion": version, "continue": next_page}, "items": items})


def events(*pairs):
    return 200, "".join(json.dumps({"type": kind, "object": item}) + "\n" for kind, item in pairs)


class ScriptedServer(BaseHTTPRequestHandler):
    """Answers requests for Services from a script. All else is empty."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        status, body, *headers = events() if "watch" in query else page()
        if url.path == "/api/v1/services":
            if self.server.script:
                status, body, *headers = self.server.script.pop(0)
            self.server.queries.append(query | {"time": time.monotonic()})
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value() if callable(value) else value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def play(in_sandbox, tmp_path):
    def run(*script):
        """Give what was delivered and asked, up to the first request after the script."""
        server.script, server.queries = list(script), []
        with recording(ApiSource(tmp_path / "kubeconfig", None, QUICK)) as seen:
            eventually(lambda: len(server.queries) > len(script) and seen.deliveries)
        return seen, server.queries

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedServer) as server:
        (tmp_path / "kubeconfig").write_text(
            json.dumps(kubeconfig_for(f"http://127.0.0.1:{server.server_port}"))
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield run
        server.shutdown()


def names(seen):
    return {key.name for key in seen.objects}


def test_a_watch_resumes_from_a_bookmark(play):
    seen, queries = play(
        page("web", version="5"), events(("BOOKMARK", {"metadata": {"resourceVersion": "9"}}))
    )
    assert [query["resourceVersion"] for query in queries[1:3]] == ["5", "9"]
    assert queries[1]["allowWatchBookmarks"] == "true"
    assert len(seen.deliveries) == 1


@pytest.mark.parametrize(
    "refusal", [events(("ERROR", GONE)), (410, json.dumps(GONE))], ids=["event", "status"]
)
def test_410_leads_to_a_relist(play, refusal):
    seen, _ = play(page("old"), refusal, page("new"))
    assert names(seen) == {"new"}


def test_a_list_that_expires_halfway_counts_for_nothing(play):
    seen, queries = play(page("early", next_page="more"), (410, json.dumps(GONE)), page("late"))
    assert [query.get("continue") for query in queries[:3]] == [None, "more", None]
    assert delivered(seen) == [{"late"}]


def busy(code, retry_after):
    return code, "Too many requests, please try again later.", ("Retry-After", retry_after)


def delivered(seen):
    return [{key.name for key in each} for each in seen.deliveries]


@pytest.mark.parametrize(
    "refusal",
    [
        busy(429, "1"),
        busy(503, lambda: formatdate(time.time() + 3, usegmt=True)),
        (429, json.dumps({"details": {"retryAfterSeconds": 1}})),
    ],
    ids=["seconds", "date", "status"],
)
def test_a_list_waits_as_it_is_told_and_goes_on_from_its_page(play, refusal):
    seen, queries = play(page("early", next_page="more"), refusal, page("late"))
    assert [query.get("continue") for query in queries[:3]] == [None, "more", "more"]
    assert queries[2]["time"] - queries[1]["time"] >= 1
    assert delivered(seen) == [{"early", "late"}]


def test_a_first_page_and_a_watch_wait_as_they_are_told_and_cost_no_relist(play):
    event = events(("ERROR", {"code": 429, "details": {"retryAfterSeconds": 1}}))
    _, queries = play(busy(429, "1"), page(version="5"), busy(503, "1"), event)
    assert [query.get("resourceVersion") for query in queries[:5]] == [None, None, "5", "5", "5"]
    for refused in (0, 2, 3):
        assert queries[refused + 1]["time"] - queries[refused]["time"] >= 1


@pytest.mark.parametrize("retry_after", ["soon", "-5", "", "1 Jan 99999999999999999999 00:00:00 GMT"])
def test_a_list_outlasts_any_number_of_429s_whatever_their_header(play, retry_after):
    seen, _ = play(page("early", next_page="more"), *[busy(429, retry_after)] * 8, page("late"))
    assert delivered(seen) == [{"early", "late"}]


def test_no_server_can_ask_for_more_than_a_minute():
    assert error_from(b"", 429, retry_after=86400).retry_after == 60
    assert error_from(b'{"details": {"retryAfterSeconds": 86400}}').retry_after == 60


def test_a_page_that_keeps_failing_is_given_up(play):
    seen, queries = play(page("early", next_page="more"), *[(500, "no such revision")] * 5, page("late"))
    assert [query.get("continue") for query in queries[:7]] == [None, *["more"] * 5, None]
    assert delivered(seen) == [{"late"}]


def test_a_list_that_keeps_expiring_asks_for_larger_pages(play):
    expiring = (page("early", next_page="more"), (410, json.dumps(GONE)))
    _, queries = play(*expiring, *expiring, page("late"), (410, json.dumps(GONE)))
    assert [query["limit"] for query in queries[0:7:2]] == ["500", "2000", "8000", "500"]


def test_events_before_an_error_are_not_lost(play):
    added = {"metadata": {"namespace": "default", "name": "web", "resourceVersion": "2"}}
    seen, _ = play(page(), events(("ADDED", added), ("ERROR", GONE)), page("web"))
    assert names(seen) == {"web"}


def test_half_an_event_is_asked_for_again(play):
    _, queries = play(
        page(version="5"), (200, '{"type": "ADDED", "object": {"metadata": {"resourceVersion": "6"')
    )
    assert queries[2]["resourceVersion"] == "5"


def test_another_kind_of_server_is_reported_and_prunes_nothing(play, caplog):
    seen, _ = play((200, "<html>"), (200, "{}"), (502, "Bad \x1b[2J\ngateway"), page("web"))
    assert delivered(seen) == [{"web"}]
    assert "not a Kubernetes API server's" in caplog.messages[0]
    assert caplog.messages[2].endswith(r"Bad \x1b[2J gateway (HTTP 502)")


def test_pauses_double_up_to_a_limit_with_jitter():
    backoff = Backoff(1, 8)
    for ceiling in (1, 2, 4, 8, 8):
        assert ceiling / 2 <= backoff.next_pause() <= ceiling
    assert len({backoff.next_pause() for _ in range(20)}) > 1
    backoff.reset()
    assert backoff.next_pause() <= 1


def test_every_kind_has_a_resource():
    assert {resource.kind for resource in RESOURCES} == set(KINDS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "empty"),
        ("clusters: [", "line 2"),
        ("just text", "does not have the form of a kubeconfig"),
        (kubeconfig_for("https://127.0.0.1") | {"current-context": "other"}, "other"),
        (kubeconfig_for("https://127.0.0.1") | {"users": [{"name": "u", "token": "secret"}]}, "key user"),
        (kubeconfig_for("https://127.0.0.1") | {"clusters": [{"name": "k", "cluster": {}}]}, "not a URL"),
        (kubeconfig_for("https://127.0.0.1", {"tokenFile": "absent"}), "absent"),
        (kubeconfig_for("https://127.0.0.1", {"token": "secret\nmore"}), "not one line"),
    ],
)
def test_a_bad_kubeconfig_is_one_line_without_secrets(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    path = (tmp_path / "config").relative_to(tmp_path)
    if content is not None:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(DataplaneError, match=f"^--kubeconfig config: .*{cause}") as raised:
        ApiSource(path, None)
    assert str(raised.value).isprintable()
    assert "secret" not in str(raised.value)


def test_outside_a_pod_the_flags_are_named(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(DataplaneError, match=r"no in-cluster credentials .*--kubeconfig"):
        ApiSource(None, None)


@pytest.mark.parametrize("text", ["127.0.0.1:6443", "ftp://127.0.0.1", "https://", "https://127.0.0.1:port"])
def test_a_bad_server_address_names_its_flag(text):
    with pytest.raises(DataplaneError, match=r"^--api-server"):
        ApiSource(None, text)
