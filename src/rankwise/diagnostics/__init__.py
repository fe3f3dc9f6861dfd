"""Proves a cluster's collectives sound (`check`) and measures them (`bench`), from one table of collectives."""
