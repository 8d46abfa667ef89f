"""The pictures of timelines, GEMM configurations and benchmark results. Objects import them when asked to draw."""
