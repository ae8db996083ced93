"""Transactions, and what differs from one database to the next."""
