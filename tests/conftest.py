import gc

pytest_plugins = ["cute_kernels.testing.fixtures"]

# Each decoded kernel is many thousands of closures. At Python's usual pace, collections take an eighth of the run.
gc.set_threshold(200_000)
