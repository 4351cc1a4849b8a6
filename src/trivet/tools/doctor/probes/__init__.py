"""The doctor's live checks. Whatever touches a driver or a framework runs in a child process."""
