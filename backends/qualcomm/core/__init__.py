"""What a program is compiled for: chips, formats and plans."""
