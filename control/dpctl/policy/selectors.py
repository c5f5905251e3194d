"""The label selector that a suggested policy uses for each workload."""

from collections.abc import Callable
from functools import cache

from control.dpctl.output import Record
from control.policy_facts import Labels

_RESOURCES = {
    "Deployment": "deployments",
    "StatefulSet": "statefulsets",
    "DaemonSet": "daemonsets",
    "ReplicaSet": "replicasets",
}
# What controllers add, and what usually differs from one release of a workload to the next.
_CHANGING_LABELS = {
    *(
        "pod-template-hash",
        "rollouts-pod-template-hash",
        "controller-revision-hash",
        "pod-template-generation",
    ),
    *("statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", "controller-uid"),
    *("batch.kubernetes.io/controller-uid", "batch.kubernetes.io/job-completion-index"),
    *("app.kubernetes.io/version", "helm.sh/chart"),
}
_JOB_LABELS = {"job-name", "batch.kubernetes.io/job-name"}
_NAMING_LABELS = {
    "app",
    "k8s-app",
    *(f"app.kubernetes.io/{each}" for each in ("name", "instance", "component")),
}


class Selectors:
    """Finds a workload's own selector, or else makes one from its pods' labels.

    `remarks` has the doubts, and `missed` the workloads that cannot be selected.
    `read_object` gives the API server's object at a path, or None. `workloads_in` gives the labels of the
    pods of each workload in a namespace.
    """

    def __init__(
        self,
        read_object: Callable[[str], Record | None],
        workloads_in: Callable[[str], dict[str, list[Labels]]],
    ) -> None:
        self._read_object, self.workloads_in = read_object, cache(workloads_in)
        self.remarks: list[str] = []
        self.missed: list[str] = []
        self.of = cache(self._find)

    def breadth(self, namespace: str, workload: str) -> int:
        """How many workloads this one's selector matches, going by its labels."""
        labels = (self.of(namespace, workload) or {}).get("matchLabels", {}).items()
        return sum(
            any(labels <= each.items() for each in pods) for pods in self.workloads_in(namespace).values()
        )

    def _find(self, namespace: str, workload: str) -> Record | None:
        kind, _, name = workload.partition("/")
        if resource := _RESOURCES.get(kind):
            found = self._read_object(f"/apis/apps/v1/namespaces/{namespace}/{resource}/{name}")
            if found:
                return dict(found["spec"]["selector"])
        title, others = f"{namespace}/{workload}", dict(self.workloads_in(namespace))
        pods = others.pop(workload, None)
        if kind == "CronJob" and (
            job := self._read_object(f"/apis/batch/v1/namespaces/{namespace}/cronjobs/{name}")
        ):
            pods = [job["spec"]["jobTemplate"]["spec"]["template"].get("metadata", {}).get("labels", {})]
        if not pods:
            self.missed.append(f"{title} has no pod now whose labels could select it, so no rule is for it.")
            return None
        ignored = _CHANGING_LABELS | (_JOB_LABELS if kind == "CronJob" else set())
        shared = {
            key: value
            for key, value in pods[0].items()
            if key not in ignored and all(each.get(key) == value for each in pods)
        }

        def also_selected(labels: Labels) -> list[str]:
            return sorted(
                other for other, its in others.items() if any(labels.items() <= each.items() for each in its)
            )

        naming = {key: value for key, value in shared.items() if key in _NAMING_LABELS}
        labels = naming if naming and not also_selected(naming) else shared
        if not labels:
            self.remarks.append(
                f"{title} has no lasting label, so its rules are for every pod of {namespace}."
            )
        elif wrong := also_selected(labels):
            self.remarks.append(f"The labels of {title} also select {', '.join(wrong)}.")
        return {"matchLabels": labels} if labels else {}
