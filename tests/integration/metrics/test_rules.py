"""The alerting rules, under promtool."""

from pathlib import Path

import yaml

from tests.harness.prometheus import MONITORING

RULES, CASES = MONITORING / "alerts.yaml", Path(__file__).with_name("alerts_test.yaml")


def test_the_rules_are_valid_and_pass_their_cases(promtool):
    promtool("check", "rules", RULES)
    promtool("test", "rules", CASES)


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    alerts = {
        rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    }
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(alert, fires) for alert in alerts for fires in (True, False)}
