# For `promtool test rules`. In each case the instance `bad` must fire and `good` must not.
rule_files:
  - ../../../deploy/chart/monitoring/alerts.yaml

tests:
  - interval: 1m
    input_series:
      - {series: 'dataplane_backend_fallback_info{instance="bad",cause="attach"}', values: 1x20}
      - {series: 'dataplane_backend_info{instance="good",backend="netlink"}', values: 1x20}
    alert_rule_test:
      - {alertname: DataplaneFallbackActive, eval_time: 5m}
      - alertname: DataplaneFallbackActive
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, cause: attach, severity: warning}
            exp_annotations:
              summary: bad runs the slower netlink backend (attach)
              description: "`dpctl status` on the node says why eBPF is unavailable."

  - interval: 1m
    input_series:
      - {series: 'dataplane_map_entries{instance="bad",map="flows"}', values: 95x20}
      - {series: 'dataplane_map_capacity{instance="bad",map="flows"}', values: 100x20}
      - {series: 'dataplane_map_entries{instance="good",map="flows"}', values: 89x20}
      - {series: 'dataplane_map_capacity{instance="good",map="flows"}', values: 100x20}
      - {series: 'dataplane_map_entries{instance="good",map="unlimited"}', values: 5x20}
      - {series: 'dataplane_map_capacity{instance="good",map="unlimited"}', values: 0+0x20}
    alert_rule_test:
      - {alertname: DataplaneMapNearlyFull, eval_time: 5m}
      - alertname: DataplaneMapNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, map: flows, severity: warning}
            exp_annotations:
              summary: The table flows on bad is 95% full
              description: "`dpctl doctor` on the node names the limit to raise."

  - interval: 1m
    input_series:
      - {series: 'dataplane_ipam_addresses{instance="bad",family="ipv4",state="used"}', values: 95x20}
      - {series: 'dataplane_ipam_addresses{instance="bad",family="ipv4",state="free"}', values: 5x20}
      - {series: 'dataplane_ipam_addresses{instance="bad",family="ipv6",state="used"}', values: 95x20}
      - {series: 'dataplane_ipam_addresses{instance="bad",family="ipv6",state="free"}', values: 65000x20}
      - {series: 'dataplane_ipam_addresses{instance="good",family="ipv4",state="used"}', values: 110x20}
      - {series: 'dataplane_ipam_addresses{instance="good",family="ipv4",state="free"}', values: 143x20}
    alert_rule_test:
      - {alertname: DataplaneAddressesRunningOut, eval_time: 5m}
      - alertname: DataplaneAddressesRunningOut
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, family: ipv4, severity: warning}
            exp_annotations:
              summary: bad has assigned 95% of its ipv4 pod CIDR
              description: Pods cannot start once it is full. Lower the kubelet's maxPods, or give nodes larger pod CIDRs.

  - interval: 1m
    input_series:
      - {series: 'dataplane_sync_pending_seconds{instance="bad"}', values: 0+60x20}
      - {series: 'dataplane_synced{instance="bad"}', values: 1x20}
      - {series: 'dataplane_sync_pending_seconds{instance="bad-from-the-start"}', values: 0+0x20}
      - {series: 'dataplane_synced{instance="bad-from-the-start"}', values: 0+0x20}
      - {series: 'dataplane_sync_pending_seconds{instance="good"}', values: 0 70 130 0+0x17}
      - {series: 'dataplane_synced{instance="good"}', values: 0 1x19}
    alert_rule_test:
      - {alertname: DataplaneSyncStalled, eval_time: 3m}
      - alertname: DataplaneSyncStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad does not keep up with the cluster
              description: &stalled "The node forwards by what it last programmed. `dpctl status` on it lists what fails."
          - exp_labels: {instance: bad-from-the-start, severity: critical}
            exp_annotations:
              summary: bad-from-the-start does not keep up with the cluster
              description: *stalled

  - interval: 1m
    input_series:
      - {series: 'dataplane_source_problems{instance="bad"}', values: 3x20}
      - {series: 'dataplane_source_problems{instance="good"}', values: 3 3 0+0x18}
    alert_rule_test:
      - {alertname: DataplaneObjectsUnreadable, eval_time: 5m}
      - alertname: DataplaneObjectsUnreadable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad cannot watch the API server, or cannot read an object
              description: The node misses those changes. `dpctl status` on it names the cause.

  - interval: 1m
    input_series:
      - {series: 'dataplane_flow_events_lost_total{instance="bad",cause="buffer_full"}', values: 0+0x10 7x30}
      - {series: 'dataplane_flow_events_lost_total{instance="good",cause="buffer_full"}', values: 7x40}
      - {series: 'dataplane_flow_events_lost_total{instance="good",cause="rate_limit"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: DataplaneFlowEventsLost, eval_time: 5m}
      - alertname: DataplaneFlowEventsLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, cause: buffer_full, severity: warning}
            exp_annotations:
              summary: bad loses flow records (buffer_full)
              description: Traffic is not affected, but the flow log has gaps.
      - {alertname: DataplaneFlowEventsLost, eval_time: 30m}

  - interval: 1m
    input_series:
      - {series: 'dataplane_peer_faults{instance="bad",fault="unreachable"}', values: 3x20}
      - {series: 'dataplane_peer_faults{instance="also-bad",fault="unreachable"}', values: 1x20}
      - {series: 'dataplane_peer_faults{instance="good",fault="unreachable"}', values: 0x20}
      - {series: 'dataplane_peer_faults{instance="bad",fault="small_mtu"}', values: 2x20}
      - {series: 'dataplane_peer_faults{instance="good",fault="small_mtu"}', values: 1x5 0x15}
    alert_rule_test:
      - {alertname: DataplanePeersUnreachable, eval_time: 5m}
      - alertname: DataplanePeersUnreachable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {fault: unreachable, severity: warning}
            exp_annotations:
              summary: 2 node(s) cannot reach the pods of some other node
              description: "`dpctl status` on a node whose dataplane_peer_faults is above 0 names the peers and the cause."
      - {alertname: DataplanePathMtuTooSmall, eval_time: 5m}
      - alertname: DataplanePathMtuTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {fault: small_mtu, severity: warning}
            exp_annotations:
              summary: Packets of the pods' MTU from 1 node(s) do not reach some other node
              description: "`dpctl doctor` on a node whose dataplane_peer_faults is above 0 finds the MTU that fits."

  - interval: 1m
    input_series:
      - {series: 'dataplane_policy_faults{instance="one",cause="policy"}', values: 3x10 0x10}
      - {series: 'dataplane_policy_faults{instance="other",cause="policy"}', values: 3x10 0x10}
      - {series: 'dataplane_policy_faults{instance="one",cause="kernel"}', values: 0x20}
    alert_rule_test:
      - {alertname: DataplanePolicyFailsClosed, eval_time: 1m}
      - alertname: DataplanePolicyFailsClosed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {cause: policy, severity: critical}
            exp_annotations:
              summary: Network policy fails closed on 2 node(s) (policy)
              description: "Traffic that was meant to pass may be dropped. `dpctl status` on a node whose dataplane_policy_faults is above 0 names the fault."
      - {alertname: DataplanePolicyFailsClosed, eval_time: 15m}

  - interval: 1m
    input_series:
      - {series: 'dataplane_encryption_peer_fault{instance="one",peer="bad",state="stale"}', values: 1x20}
      - {series: 'dataplane_encryption_peer_fault{instance="other",peer="bad",state="stale"}', values: 1x20}
      - {series: 'dataplane_encryption_peer_fault{instance="one",peer="good",state="no-key"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: DataplaneEncryptionFails, eval_time: 2m}
      - alertname: DataplaneEncryptionFails
        eval_time: 10m
        exp_alerts:
          - exp_labels: {peer: bad, state: stale, severity: warning}
            exp_annotations:
              summary: 2 node(s) cannot encrypt to bad (stale)
              description: "Pods' traffic is in the clear under `prefer`, and dropped under `require`. `dpctl doctor` names the cause."
