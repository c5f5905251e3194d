"""Setting a real API server up for tests of the API source."""

from control.sources.api.timing import ApiSettings
from dataplane.errors import DataplaneError
from tests.harness.sources.recorder import eventually

QUICK = ApiSettings(first_pause=0.05, longest_pause=0.2)


def reader(control_plane, namespace, name, resources=("*",)):
    """A ServiceAccount's token, and the binding that lets it read."""
    account = {"kind": "ServiceAccount", "name": name, "namespace": namespace}
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": f"{namespace}-{name}"}}
    rule = {
        "apiGroups": ["*"],
        "resources": list(resources),
        "verbs": ["list", "watch"],
    }
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": f"{namespace}-{name}"}
    binding = rbac | {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": [account]}
    control_plane.apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}},
        rbac | {"kind": "ClusterRole", "rules": [rule]},
        binding,
    )
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
    return control_plane.request("POST", path, {"spec": {}})["status"]["token"], binding


def succeeds(action, *arguments):
    try:
        action(*arguments)
    except DataplaneError:
        return False
    return True


def create(control_plane, manifest):
    """Apply a manifest, retrying, since a new kind is served only a moment after its definition."""
    eventually(lambda: succeeds(control_plane.apply, manifest))
