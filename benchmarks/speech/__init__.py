"""Speech: two synthesisers and a detector of voices, whose sizes and loops the data decides."""
