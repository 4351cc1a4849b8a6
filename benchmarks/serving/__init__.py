"""Batch jobs and the server."""
