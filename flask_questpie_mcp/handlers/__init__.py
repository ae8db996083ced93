"""Tools, resources and prompts, each built into an operation."""
