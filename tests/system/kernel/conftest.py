collect_ignore = ["in_guest"]  # test_backports.py runs them, under the kernel that they need
