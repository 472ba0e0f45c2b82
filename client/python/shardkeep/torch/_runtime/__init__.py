"""What the whole adapter builds on: joining the job, GPU streams, dtypes and autograd's phase."""
