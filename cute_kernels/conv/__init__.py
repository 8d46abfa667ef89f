"""Convolution as an implicit product on the GEMM pipeline."""
