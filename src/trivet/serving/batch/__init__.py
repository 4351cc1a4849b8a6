"""Resumable inference over a folder tree.

The command's own process walks the tree, keeps the journal and deals out chunks of files (`run`, `dispatch`). Each
device has a `station`: a process or a Ray actor that holds the session. A station's `clerk` processes read, stack and
write the files, so the interpreter that drives a device does nothing for each file, and any of them may die.
"""
