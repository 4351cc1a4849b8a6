"""What only a CPU runs: its map and stencil, and the parts that its mainloops for matmuls and attention share."""
