"""What every round is made of: updates, validation, the pipeline and its verdicts."""
