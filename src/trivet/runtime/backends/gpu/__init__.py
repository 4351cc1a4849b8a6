"""CUDA and ROCm. HIP mirrors CUDA's driver API, so one device serves both, through a table for each vendor."""
