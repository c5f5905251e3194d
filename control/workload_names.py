"""The ways in which users may write a workload's name."""

_SHORT_KINDS = {
    "deployment": "deploy",
    "statefulset": "sts",
    "daemonset": "ds",
    "replicaset": "rs",
    "cronjob": "cj",
    "pod": "po",
}


def names_workload(wanted: str, namespace: str, workload: str) -> bool:
    """Whether `wanted` is this workload: its name, after its namespace, its kind, or both."""
    kind, _, name = workload.lower().partition("/")
    kinds = (kind, f"{kind}s", _SHORT_KINDS.get(kind, kind))
    qualified = (f"{prefix}{each}/{name}" for prefix in ("", f"{namespace}/") for each in kinds)
    return wanted.lower() in (name, f"{namespace}/{name}", *qualified)


def is_kind(text: str) -> bool:
    """Whether the text is a kind of workload, and so no namespace. Those have no capital letters."""
    known = (*_SHORT_KINDS, *_SHORT_KINDS.values(), "job")
    return text != text.lower() or text in known or text.removesuffix("s") in known
