"""Portable GPU kernels and CUDA graphs for vLLM."""
