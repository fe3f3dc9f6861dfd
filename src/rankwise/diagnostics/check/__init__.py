"""Runs collectives on known data, and names the rank or link that spoils them."""
