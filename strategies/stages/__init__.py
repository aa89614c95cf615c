"""The steps that can come before or after a defense's rule, one file for each."""
