# Prometheus alerting rules. docs/reference/metrics.md says what to do about each.
groups:
  - name: dataplane-agent
    rules:
      - alert: DataplaneFallbackActive
        expr: dataplane_backend_fallback_info == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} runs the slower netlink backend ({{ $labels.cause }})"
          description: "`dpctl status` on the node says why eBPF is unavailable."

      - alert: DataplaneMapNearlyFull
        expr: dataplane_map_entries / (dataplane_map_capacity > 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The table {{ $labels.map }} on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: "`dpctl doctor` on the node names the limit to raise."

      - alert: DataplaneAddressesRunningOut
        expr: >-
          sum without (state) (dataplane_ipam_addresses{state="used"})
          / sum without (state) (dataplane_ipam_addresses) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has assigned {{ $value | humanizePercentage }} of its {{ $labels.family }} pod CIDR"
          description: "Pods cannot start once it is full. Lower the kubelet's maxPods, or give nodes larger pod CIDRs."

      - alert: DataplaneSyncStalled
        expr: dataplane_sync_pending_seconds > 60 or dataplane_synced == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not keep up with the cluster"
          description: "The node forwards by what it last programmed. `dpctl status` on it lists what fails."

      - alert: DataplaneObjectsUnreadable
        expr: dataplane_source_problems > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot watch the API server, or cannot read an object"
          description: "The node misses those changes. `dpctl status` on it names the cause."

      - alert: DataplanePeersUnreachable
        # One node that is down shows on all others, so this is one alert for the cluster.
        expr: count without (instance, pod, node) (dataplane_peer_faults{fault="unreachable"} > 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} node(s) cannot reach the pods of some other node"
          description: "`dpctl status` on a node whose dataplane_peer_faults is above 0 names the peers and the cause."

      - alert: DataplanePathMtuTooSmall
        expr: count without (instance, pod, node) (dataplane_peer_faults{fault="small_mtu"} > 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Packets of the pods' MTU from {{ $value }} node(s) do not reach some other node"
          description: "`dpctl doctor` on a node whose dataplane_peer_faults is above 0 finds the MTU that fits."

      - alert: DataplaneEncryptionFails
        # A peer's fault shows on all other nodes, so this is one alert for each peer.
        expr: count without (instance, pod, node) (dataplane_encryption_peer_fault)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} node(s) cannot encrypt to {{ $labels.peer }} ({{ $labels.state }})"
          description: "Pods' traffic is in the clear under `prefer`, and dropped under `require`. `dpctl doctor` names the cause."

      - alert: DataplaneFlowEventsLost
        # Records of drops are rate-limited by design, and dataplane_drops_total still counts them.
        expr: increase(dataplane_flow_events_lost_total{cause!="rate_limit"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} loses flow records ({{ $labels.cause }})"
          description: "Traffic is not affected, but the flow log has gaps."

      - alert: DataplanePolicyFailsClosed
        # A faulty policy shows on every node, so this is one alert for the cluster and cause.
        expr: count without (instance, pod, node) (dataplane_policy_faults > 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Network policy fails closed on {{ $value }} node(s) ({{ $labels.cause }})"
          description: "Traffic that was meant to pass may be dropped. `dpctl status` on a node whose dataplane_policy_faults is above 0 names the fault."
