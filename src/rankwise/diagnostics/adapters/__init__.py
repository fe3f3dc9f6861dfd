"""Communicators for other libraries. Each module imports its library, so each is loaded only on request."""
