import pytest

from tests.harness.kubelet_cluster import IMAGE_ARCHIVE, KubeletCluster
from tests.harness.lab import binaries, kubelet, kubernetes, workload_image
from tests.harness.prerequisites import require


@pytest.fixture(scope="package")
def cluster(in_sandbox):
    for program in (*kubernetes.PROGRAMS, *kubelet.PROGRAMS, *workload_image.PROGRAMS, "kube-scheduler"):
        require(binaries.find(program), f"{program}: run `make test-cluster`")
    require(kubelet.containerd_folder(), "containerd 2: run `make test-cluster`")
    require(IMAGE_ARCHIVE.exists(), "the image: run `make image`")
    with KubeletCluster() as running:
        running.start()
        yield running


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Each test builds on those before it, so the first failure ends the run."""
    report = yield
    if report.failed and (running := item.funcargs.get("cluster")):
        report.sections.append(("the cluster", running.report()))
        item.session.shouldfail = "the later tests need this one"
    return report
