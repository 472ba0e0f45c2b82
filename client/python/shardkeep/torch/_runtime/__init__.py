"""Holds the adapter's basics: joining the job, GPU streams, dtypes and autograd's phase."""
