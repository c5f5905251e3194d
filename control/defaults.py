"""Where things lie on a node unless a flag says otherwise."""

STATE_DIR = "/run/dataplane"
BPFFS_DIR = "/sys/fs/bpf/dataplane"
CNI_CONF_DIR = "/etc/cni/net.d"
CNI_BIN_DIR = "/opt/cni/bin"
STATE_DIRS_VARIABLE = "DATAPLANE_PLUGIN_STATE_DIRS"  # by which the lab points the kubectl plugin to its nodes

# In the state folder.
QUERY_SOCKET = "agent.sock"
LOCK_FILE = "agent.lock"
BPFFS_LINK = "bpffs"
API_SERVICE_FILE = "api-service.json"
FLOW_LOSSES_FILE = "flow-losses.json"
NETWORK_JOURNAL, POLICY_JOURNAL, PODS_JOURNAL = "network.journal", "policy.journal", "pods.journal"
LEARNED_FILE = "learned-addresses.jsonl"
GRAPH_FILE = "graph.sqlite"
NODE_NAME_FILE = "node-name"
MANIFESTS_FILE = "manifests.json"
HANDOVER_FILE = "handover.lock"
HEALTH_FILE = "health.json"
PORTS_SOCKET = "ports.sock"

# In the pod's folder.
POD_START_FILE = "birth"
KUBELET_SERVER_FILE = "kubelet-server"
PROBE_SOCKET = "probe.sock"
