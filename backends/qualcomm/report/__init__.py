"""What users read: the report, its page, and the contents of a file."""
