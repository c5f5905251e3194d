"""Tells a pod's workload from the Pod alone, so that the agent need not watch ReplicaSets and Jobs."""

import re

from control.model.objects import PodMetadata, shared

# These controllers name a ReplicaSet after themselves and the hash of its template.
_KINDS_BY_HASH_LABEL = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
# A CronJob names a Job after itself and the minutes since 1970. Since 2010, those have been above any date
# that is written as 20261229.
_SCHEDULED_JOB = re.compile(r"(.+)-(?:2[1-9]|[3-9][0-9])[0-9]{6}")


def controller_of(metadata: PodMetadata) -> str:
    """The pod's topmost controller, such as `Deployment/web`. It is empty if there is none."""
    owner = metadata.owner_references[0] if metadata.owner_references else None
    if owner is None or owner.kind == "Node":  # which owns a static pod's mirror
        return ""
    kind, name = owner.kind, owner.name
    if kind == "ReplicaSet":
        for label, parent in _KINDS_BY_HASH_LABEL.items():
            if (digest := (metadata.labels or {}).get(label)) and name.endswith(f"-{digest}"):
                return shared(f"{parent}/{name.removesuffix(f'-{digest}')}")
    elif kind == "Job" and (scheduled := _SCHEDULED_JOB.fullmatch(name)):
        kind, name = "CronJob", scheduled[1]
    return shared(f"{kind}/{name}")
