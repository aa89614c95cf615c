"""Backdoors that hide by how they train or what they send. Each takes any trigger."""
