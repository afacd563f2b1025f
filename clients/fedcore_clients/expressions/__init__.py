"""Private. A job's `where` and derived columns: a small language that sees one row at a time."""
