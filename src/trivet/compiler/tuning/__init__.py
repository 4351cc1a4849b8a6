"""The autotuner: it searches each problem's schedules on a device, and keeps the best as tuning records."""
