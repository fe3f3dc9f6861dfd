"""One file a command: arguments in, tables and pictures out."""
