"""Defenses as Flower strategies, and Flower's wire format."""
