"""Resumable inference over a folder tree.

The command's own process walks the tree, keeps the journal and hands out chunks of files (`run`, `dispatch`). Each
device has a device worker: a process or a Ray actor that holds the session. Its I/O workers are further processes that
read, stack and write the files, so the process that drives a device does no work per file. Any worker may die.
"""
