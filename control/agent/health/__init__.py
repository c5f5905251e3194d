"""The health checks of load balancers, answered as kube-proxy does."""
