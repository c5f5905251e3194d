"""The suites of pods' and Services' traffic, on each backend and through the tunnel."""

from tests.harness.suites import cluster_ip, collect, external, host_ports, nat, pods

TestPods = collect(pods)
TestClusterIp = collect(cluster_ip)
TestExternal = collect(external)
TestHostPorts = collect(host_ports)
TestNat = collect(nat)
