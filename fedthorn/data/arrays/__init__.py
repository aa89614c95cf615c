"""Labelled arrays: what they hold, and the scales that sites agree on."""
