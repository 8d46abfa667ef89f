"""`python -m cute_kernels bench`: our kernels timed beside their peers."""
