pytest_plugins = ["cute_kernels.testing.fixtures"]
