"""Reference sessions, the error measure, the tolerances and the check of a block. See docs/checking.md.

Nothing here imports the pass: a check shares no code with the thing that it checks.
"""
