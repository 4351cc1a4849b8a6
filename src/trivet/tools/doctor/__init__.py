"""Finding out about this machine: collectors that only read it, and probes that run on its GPUs."""
