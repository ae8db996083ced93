"""Tools that call the app's own views, through an in-process request."""
