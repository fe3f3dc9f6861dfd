"""What every parallelism shares: groups, agreement between ranks, the mesh, random streams and launching."""
