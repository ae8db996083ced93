"""Remote jobs, whose authority comes only from their authorizer."""
