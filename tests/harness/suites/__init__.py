"""Traffic tests that run on more than one kind of cluster.

A suite knows its cluster only as the fixture `world`. A test file chooses the cluster, and collects the suite
with `collect`: plain clusters, clusters with XDP, and clusters that also run kube-proxy.
"""


def collect(suite, where=lambda test: True):
    """Return a class for pytest to collect, with the tests of the module `suite` that `where` accepts."""
    tests = {
        name: staticmethod(test)
        for name, test in vars(suite).items()
        if name.startswith("test_") and where(test)
    }
    return type(suite.__name__, (), tests)
