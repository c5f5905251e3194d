apiVersion: v2
name: dataplane-agent
description: The node network for Kubernetes in one agent
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
