"""The ways in which users may write the name of a workload, a pod or a Service."""

_SHORT_KINDS = {
    "deployment": "deploy",
    "statefulset": "sts",
    "daemonset": "ds",
    "replicaset": "rs",
    "cronjob": "cj",
    "pod": "po",
    "service": "svc",
}


def names_workload(wanted: str, namespace: str, workload: str) -> bool:
    """Whether `wanted` is this workload: its name, after its namespace, its kind, or both."""
    kind, _, name = workload.lower().partition("/")
    kinds = (kind, f"{kind}s", _SHORT_KINDS.get(kind, kind))
    qualified = (f"{prefix}{each}/{name}" for prefix in ("", f"{namespace}/") for each in kinds)
    return wanted.lower() in (name, f"{namespace}/{name}", *qualified)


def without_kind(text: str, kind: str) -> str:
    """A name such as `shop/svc/db` without its kind, if that is the given one."""
    *before, name = text.split("/")
    if before and before[-1].lower() in (kind, f"{kind}s", _SHORT_KINDS[kind]):
        before.pop()
    return "/".join([*before, name])


def is_kind(text: str) -> bool:
    """Whether the text is a kind of object, and so no namespace. Those have no capital letters."""
    known = (*_SHORT_KINDS, *_SHORT_KINDS.values(), "job")
    return text != text.lower() or text in known or text.removesuffix("s") in known
