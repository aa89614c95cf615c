"""The cells that hold labels, as classes, numbers or sets of labels."""
