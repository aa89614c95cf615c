"""Threads, compiled kernels, geometry and seeded random streams."""
