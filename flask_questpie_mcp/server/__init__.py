"""The one pipeline that every call takes, and the limits around it."""
