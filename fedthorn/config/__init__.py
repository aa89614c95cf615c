"""The settings that users write: their schema, specs and plugins."""
