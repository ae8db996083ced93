"""What version 0.1.0 offered and stored must keep working."""
