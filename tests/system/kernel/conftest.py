collect_ignore = ["in_guest", "in_guest_exhaustive"]  # test_backports.py runs them, under their kernel
