"""Any mix of tensor, data and pipeline parallelism behind one `Trainer`. Start with `parallelize.py`."""
