collect_ignore = ["in_guest"]  # test_under_debian.py runs them, under a kernel that has WireGuard
