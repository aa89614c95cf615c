"""Looking for a backdoor in a finished model, naming who taught it, and removing it."""
