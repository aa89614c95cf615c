"""The run folder, its checkpoints, and the versions of all stored formats."""
