# These change the whole process, so `make test-gpu-offline` runs them apart.
collect_ignore = ["offline"]
