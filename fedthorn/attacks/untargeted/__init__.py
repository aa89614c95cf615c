"""Attacks that harm the model as a whole, and have no trigger."""
