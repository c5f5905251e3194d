apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "dataplane.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dataplane.selector" . | nindent 6 }}
  updateStrategy:
    {{- if eq .Values.updateStrategy.type "OnDelete" }}
    type: OnDelete
    {{- else }}
    {{- toYaml .Values.updateStrategy | nindent 4 }}
    {{- end }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- merge (include "dataplane.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "agent") .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: dataplane-agent
      priorityClassName: {{ .Values.priorityClassName | quote }}
      hostNetwork: true
      dnsPolicy: Default # the cluster's DNS waits for this pod
      enableServiceLinks: false
      terminationGracePeriodSeconds: 25 # the agent waits up to 15 s for the pod that replaces it
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              # For migrating and uninstalling node by node.
              - matchExpressions:
                  - {key: dataplane-agent, operator: NotIn, values: [disabled]}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      initContainers:
        - name: prepare
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [python, -m, control.agent.prepare_pod, --host-root=/host, --pod-dir=/run/pod]
          args:
            {{- toYaml .Values.kubeletKubeconfigs | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            privileged: true # Kubernetes lets no other container's mount reach the node
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: pod, mountPath: /run/pod}
      containers:
        # It declares no ports: on the node's network they would keep a roll's second pod from being scheduled.
        - name: agent
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [with-net-sysctls, dataplane-agent, --pod-dir=/run/pod]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Empty until a cloud controller has given the Node an address. status.hostIP would fail the container.
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: DATAPLANE_METRICS_BIND_ADDRESS
              value: "[$(NODE_IP)]:{{ .Values.metrics.port }}"
            - name: DATAPLANE_METRICS_ON_NODE_ADDRESS
              value: "true"
            {{- with .Values.apiServer }}
            - name: DATAPLANE_API_SERVER
              value: {{ include "dataplane.text" . | quote }}
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            {{- if and (kindIs "bool" $value) (has $flag (list "xdp" "network-policy" "encryption")) }}
            {{- $value = ternary "on" "off" $value }} {{- /* YAML reads a bare `off` as false */}}
            {{- end }}
            - name: DATAPLANE_{{ $flag | replace "-" "_" | upper }}
              value: {{ include "dataplane.text" $value | quote }}
            {{- end }}
          readinessProbe:
            exec: {command: [probe, /run/pod/probe.sock, /readyz]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            exec: {command: [probe, /run/pod/probe.sock, /livez]}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            capabilities:
              drop: [ALL]
              add:
                - DAC_OVERRIDE # writing in CNI folders that another user owns
                - FOWNER # replacing files there, if such a folder is sticky
                - NET_ADMIN # links, routes, tc, nftables and the network's sysctls
                - NET_RAW # reading legacy iptables; the probes of other nodes; the pings of `dpctl doctor`
                - SYS_ADMIN # entering pods' network namespaces; bpf(2); making /proc/sys/net writable
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined} # the default one forbids writing to /sys/fs/bpf and /proc/sys/net
            seLinuxOptions: {type: spc_t} # the node's folders below have the node's labels
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: state, mountPath: /run/dataplane}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-data, mountPath: /var/lib/cni, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: pod, mountPath: /run/pod}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: bpffs, hostPath: {path: /sys/fs/bpf}}
        - {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /run/dataplane, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: {{ .Values.cni.binDir | quote }}, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: {{ .Values.cni.confDir | quote }}, type: DirectoryOrCreate}}
        - {name: cni-data, hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: pod, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
