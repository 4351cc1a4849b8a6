"""What Trivet is timed against."""
