"""`trivet doctor`: collectors that only read this machine, and probes that run on its GPUs."""
