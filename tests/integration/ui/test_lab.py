"""`dpctl lab ui` from end to end: real agents, real traffic and a real browser."""

import signal
import subprocess
import sys

import pytest

from control.lab.traffic import eventually

DENIED = "shop/Deployment/frontend>shop/StatefulSet/db"


@pytest.mark.long
def test_a_click_on_the_denied_edge_shows_its_trace_and_live_flows(page, tmp_path):
    command = [sys.executable, "-m", "control.dpctl.main", "lab", f"--dir={tmp_path / 'lab'}", "ui"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as served:
        try:
            url = served.stdout.readline().strip()
            assert url, served.stderr.read()
            page.prefer("light")
            page.open(url)
            page.wait_for("#summary", "8 workloads · 11 edges · 1 denied · 1 failing")
            assert "billing/payments → api.bank.example" in page.text("#links")

            page.click_on_map(DENIED)
            page.wait_for("#trace", "ingress is denied by NetworkPolicy shop/db-for-catalog")
            first = page.wait_for("#flows", "db-0\tdenied")
            eventually(lambda: page.text("#flows") != first, 30)
            page.keep_screenshot("shop")

            page.click_on_map("shop/Deployment/checkout>shop/Service/mail")
            page.wait_for("#trace", "its selector app=mail matches no pod")
            for link, words in {
                "/Outside client/192.168.77.1>shop/Deployment/frontend": "(NodePort)",
                "billing/Deployment/payments>/Outside server/api.bank.example": "the source becomes",
                "shop/Deployment/frontend>shop/Deployment/catalog": "2 backends",
            }.items():
                page.click_on_map(link)
                page.wait_for("#trace", words)
                page.wait_for("#flows", "closed")
            assert page.complaints() == []
        finally:
            served.send_signal(signal.SIGINT)
    assert (served.returncode, list(tmp_path.iterdir())) == (0, [])
