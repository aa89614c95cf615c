"""From settings to checked runs, and starting and ending the processes that train them."""
