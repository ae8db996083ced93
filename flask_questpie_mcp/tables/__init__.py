"""The extension's own tables, which live in the app's database."""
