"""The name by which the Flask request knows the guard."""

from .transaction import Guard

StatementGuard = Guard
