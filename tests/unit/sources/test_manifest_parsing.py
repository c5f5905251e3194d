"""From one file's bytes to its objects."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from control.sources.documents import BrokenFileError, json_documents
from control.sources.manifests.parsing import parse
from dataplane.limits import Limits

WEB = """\
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.80
  ports:
  - port: 80
"""
OBJECT = yaml.safe_load(WEB)
BARE = {"metadata": OBJECT["metadata"], "spec": OBJECT["spec"]}
KUBECTL_OUTPUT = """\
apiVersion: v1
items:
- apiVersion: v1
  kind: Service
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"Service"}
    creationTimestamp: "2026-01-01T00:00:00Z"
    managedFields:
    - fieldsV1: {f:spec: {f:ports: {.: {}, 'k:{"port":80}': {}}}}
    name: web
    namespace: default
    resourceVersion: "7"
  spec:
    clusterIP: 10.96.0.80
    ports:
    - port: 80
      targetPort: 80
  status:
    loadBalancer: {}
kind: List
metadata:
  resourceVersion: ""
"""
MERGED = """\
shared: &shared {clusterIP: 10.96.0.80, ports: [{port: 1}]}
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {ports: [{port: 80}], <<: *shared}
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def read(text, name="a.yaml"):
    return parse(name, text if isinstance(text, bytes) else text.encode(), Limits())


def only_item(text):
    contents = read(text)
    assert contents.problems == []
    (item,) = contents.items.values()
    return item


SAME_AS_WEB = {
    "empty-documents.yaml": f"---\n# nothing\n---\n{WEB}...\n---\n",
    "kubectl.yaml": KUBECTL_OUTPUT,
    "typed-list.yaml": yaml.dump({"apiVersion": "v1", "kind": "ServiceList", "items": [BARE]}),
    "nested-lists.json": json.dumps({"kind": "List", "items": [{"kind": "List", "items": [OBJECT]}]}),
    "array.json": json.dumps([OBJECT]),
    "slurped.json": json.dumps([[OBJECT]]),
    "jq.json": json.dumps({"kind": "Secret"}) + "\n" + json.dumps(OBJECT, indent="\t"),
    "json-inside.yaml": json.dumps(OBJECT),
    "no-break-space.yaml": WEB.replace("name: web", "name: web\n  annotations: {note: a\xa0b} # c:\xa0d"),
    "crlf.yaml": WEB.replace("\n", "\r\n"),
    "bom.yaml": WEB.encode("utf-8-sig"),
    "bom.json": json.dumps(OBJECT).encode("utf-8-sig"),
    "powershell.yaml": WEB.encode("utf-16"),
    "powershell.JSON": json.dumps(OBJECT).encode("utf-16"),
    "quoted-port.yaml": WEB.replace("port: 80", 'port: "80"'),
    "nulls.yaml": WEB.replace("name: web", "name: web\n  namespace:\n  labels: ~") + "status: null\n",
    "merge.yaml": MERGED,
    "twice.yaml": f"{WEB}---\n{WEB}",
}


@pytest.mark.parametrize("name", SAME_AS_WEB)
def test_forms_of_one_service(name):
    contents = read(SAME_AS_WEB[name], name)
    assert contents.problems == []
    (service,) = contents.items.values()
    assert (service.metadata.namespace, service.metadata.name) == ("default", "web")
    assert (service.spec.cluster_ip, service.spec.ports[0].port) == ("10.96.0.80", 80)


@pytest.mark.parametrize(
    "text",
    [
        WEB.replace("v1", "serving.knative.dev/v1"),
        "apiVersion: apps/v1\nkind: Deployment\nspec: {template: {metadata: {}}}",
        "apiVersion: example.com/v1\nkind: AllowList\nitems: [a, b]",
        "apiVersion: v1\nkind: Pod\nmetadata: {generateName: job-}",
        "apiVersion: v2\nname: a-helm-chart",
        "- op: add\n  value: !Ref other",
        "kind: List\nitems: null",
        yaml.dump({"apiVersion": "serving.knative.dev/v1", "kind": "ServiceList", "items": [BARE]}),
        "apiVersion: networking.gke.io/v1alpha1\nkind: FQDNNetworkPolicy\nmetadata: {name: a}",
        "apiVersion: networking.k8s.aws/v1alpha1\nkind: ClusterNetworkPolicy\nmetadata: {name: a}",
        *(
            WEB.replace("Service", kind)
            for kind in ("ServiceAccount", "Secret", "PodTemplate", "EndpointsList")
        ),
    ],
)
def test_unrelated_documents_are_ignored(text):
    contents = read(text)
    assert (contents.items, contents.problems) == ({}, [])


def listed(kind, item=OBJECT, key="items"):
    return yaml.dump({"apiVersion": "v1", "kind": kind, key: [item]})


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        *((listed(kind), "is read as `List`") for kind in ("list", "LIST", " List ", "Lsit", "Lists")),
        *(
            (listed(kind, BARE), "is read as `ServiceList`")
            for kind in ("servicelist", "Service List", "ServcieList", "ServiceLsit", "Services")
        ),
        (listed("List", key="Items"), "'Items' is read as `items`"),
        (WEB.replace("kind", "Kind"), "'Kind' is read as `kind`"),
        (WEB.replace("apiVersion", "apiversion"), "'apiversion' is read as `apiVersion`"),
        (WEB.replace("spec", "Spec"), "'Spec' is read as `spec`"),
        (WEB.replace("clusterIP", "cluster_ip"), "'cluster_ip' is read as `clusterIP`"),
        (WEB.replace("port:", "Port:"), "'Port' is read as `port`"),
        (WEB + "  Ports: []", "'Ports' is ignored beside `ports`"),
        (WEB.replace("name: web", "name: web\n  lables: {a: b}"), "unknown key 'metadata.lables'"),
    ],
)
def test_a_slip_in_a_list_or_a_key_loses_nothing_and_is_named(text, remark):
    contents = read(text)
    assert contents.items == read(WEB).items
    (problem,) = contents.problems
    assert problem.startswith("line 1: ")
    assert remark in problem


def test_names_and_labels_stay_as_written():
    metadata = only_item(
        "apiVersion: v1\nkind: Node\nmetadata:\n  name: 007\n  labels: {v: 1.10, on: no, 1: 1e3, e: }"
    ).metadata
    assert metadata.name == "007"
    assert metadata.labels == {"v": "1.10", "on": "no", "1": "1e3", "e": ""}


def test_a_number_in_json_may_be_a_name():
    assert [key.name for key in read(json.dumps(OBJECT | {"metadata": {"name": 7}}), "a.json").items] == ["7"]


@pytest.mark.parametrize(("word", "value"), [("true", True), ("False", False), ("yes", True), ("Off", False)])
def test_booleans_as_yaml_spells_them(word, value):
    item = only_item(f"{WEB}  selector: {{app: web}}\n  publishNotReadyAddresses: {word}")
    assert item.selection.publish_not_ready_addresses is value


def test_a_node_has_no_namespace():
    assert (
        only_item("{apiVersion: v1, kind: Node, metadata: {name: n1, namespace: x}}").metadata.namespace == ""
    )


def test_an_external_name_needs_no_cluster_ip():
    assert only_item(WEB.replace("clusterIP: 10.96.0.80", "type: ExternalName")).spec.type == "ExternalName"


BROKEN = [
    ("a.yaml", WEB.replace("  name", "\tname"), "line 4: found character that cannot start any token"),
    ("a.yaml", WEB + '  type: "Cluster', "unexpected end of stream .* begins on line 9"),
    ("a.yaml", WEB + WEB, "line 9: 'apiVersion' appears twice; is a `---` missing"),
    ("a.yaml", WEB.replace("web", "{{ .Release.Name }}"), "line 4: .*unrendered template"),
    ("a.yaml", WEB.replace("kind: Service\n", ""), "line 1: an object has no `kind`"),
    ("a.yaml", WEB.replace("name:", "nmae:"), "line 1: Service: `metadata.name` is missing"),
    ("a.yaml", WEB.replace("web", r'"w\e[2J"'), r"'w\\x1b\[2J' is not a valid name"),
    ("a.yaml", WEB.replace("web", "web\n  namespace: Shop"), "'Shop' is not a valid namespace"),
    ("a.yaml", WEB.replace("  clusterIP", "\xa0\xa0clusterIP"), "line 7: mapping values are not allowed"),
    (
        "a.yaml",
        WEB.replace(": ", ":\xa0").replace(":\n", ":\xa0\n"),
        "line 1: expected an object, found plain text",
    ),
    ("a.yaml", WEB.replace("kind: ", "kind:\xa0"), "could not find expected ':'.* on line 2"),
    ("a.yaml", "No resources found", "line 1: expected an object"),
    ("a.yaml", "kind: List\nitems: {a: b}", "must be a list of objects"),
    ("a.yaml", b"# caf\xe9 \n", "not UTF-8 or UTF-16 text"),
    ("a.yaml", "a: &a [*a]", r"alias \*a follows no finished anchor"),
    ("a.yaml", BOMB, "aliases expand to more than 1,000,000 values"),
    ("a.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "line 2: aliases expand to more than"),
    ("a.json", json.dumps({"kind": "List", "item": [OBJECT]}), "the `items` of a List"),
    ("a.yaml", yaml.dump({"apiVersion": "v1", "items": [OBJECT]}), "line 1: an object has no `kind`"),
    ("a.yaml", "- " * 1_000_000, "nested more than 100 levels"),
    ("a.yaml", "[" * 1_000_000, "line 1: .*nest"),
    ("a.json", "[" * 1_000_000, "nested more than 100 levels"),
    ("a.json", json.dumps(OBJECT, indent=1)[:40], "line 3: "),
    ("a.json", b'{"a": "\xe9"}', "can't decode byte 0xe9"),
]


@pytest.mark.parametrize(("name", "text", "cause"), BROKEN, ids=[cause for _, _, cause in BROKEN])
def test_a_broken_file_has_a_cause(name, text, cause):
    with pytest.raises(BrokenFileError, match=cause):
        read(text, name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WEB.replace("port: 80", "port: http"), "$.spec.ports[0].port"),
        (WEB.replace("port: 80", "port: 65536"), "<= 65535"),
        (WEB.replace("  clusterIP: 10.96.0.80\n", ""), "needs a `spec.clusterIP`"),
        (WEB.replace("apiVersion: v1\n", ""), "needs `apiVersion: v1`"),
        (WEB.replace("Service", "service"), "`kind: Service`"),
        (WEB.replace("Service", "Servcie"), "`kind: Service`"),
        (WEB.replace("v1", "apps/v1"), "needs `apiVersion: v1`"),
        ("{apiVersion: v1, kind: ' Pod ', metadata: {name: web}}", "`kind: Pod`"),
        ("{apiVersion: Discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: web}}", "k8s.io/v1`"),
        (WEB + "    targetPort: 70000", "targetPort 70000"),
        (WEB + "    targetPort: 8080.0", "targetPort '8080.0' is neither"),
        (WEB + "  selector: {matchLabels: {app: web}}", "$.spec.selector"),
        ("{apiVersion: discovery.k8s.io/v1beta1, kind: EndpointSlice, metadata: {name: web}}", "k8s.io/v1`"),
        ("{apiVersion: v1, kind: Pod, metadata: {name: web}, status: {podIP: 10.1}}", "'10.1' is not an IP"),
    ],
)
def test_a_bad_object_is_skipped_with_its_line_and_cause(text, cause):
    contents = read(f"{WEB.replace('web', 'good')}---\n{text}")
    assert [key.name for key in contents.items] == ["good"]
    assert [key.name for key in contents.skipped] == ["web"]
    (problem,) = contents.problems
    assert problem.startswith("line 10: ")
    assert cause in problem


VOCABULARY = """apiVersion v1 kind Service Pod Endpoints List items metadata name namespace labels spec
clusterIP ports port targetPort selector status podIP subsets << 80 --1 \u00b2"""
WORDS = st.sampled_from(VOCABULARY.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.sampled_from(["Service", "Pod", "Endpoints", "List", "PodList"]),
    st.dictionaries(WORDS, VALUES, max_size=3),
)
def test_any_shape_is_read_or_refused_with_a_cause(kind, fields):
    value = OBJECT | {"kind": kind} | fields
    for name, text in (("a.json", json.dumps(value)), ("a.yaml", yaml.dump(value))):
        try:
            contents = read(text, name)
        except BrokenFileError as error:
            assert str(error)
        else:
            assert len(contents.problems) >= len(contents.skipped)


def test_a_line_indented_with_no_break_spaces_is_reported():
    (problem,) = read(WEB + "\xa0\xa0type: NodePort\n", "a.yaml").problems
    assert r"the unknown key '\xa0\xa0type' is ignored" in problem


def test_half_a_character_in_json_is_refused_and_a_whole_one_is_kept():
    with pytest.raises(BrokenFileError, match=r"not UTF-8 or UTF-16 text: .*\\ud83d"):
        json_documents(rb'{"cut": "x\ud83d"}')
    (document,) = json_documents(rb'{"whole": "\ud83d\ude00"}')
    assert document.value == {"whole": "\U0001f600"}
