"""Times collectives, with peers interleaved in the same processes."""
