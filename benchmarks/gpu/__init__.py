"""Runs the PyTorch paths on a CUDA card."""
