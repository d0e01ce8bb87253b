"""A reader for each file format, from a path to an iterator of records."""
