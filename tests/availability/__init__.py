"""No caller can stall the site."""
