"""A whole run, as `rankwise train` makes it: `options`, then `setup` before ranks start, then `loop` on each rank."""
