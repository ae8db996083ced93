"""Authentication, access rules and scopes."""
