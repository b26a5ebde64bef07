"""What a program costs, by the compiler's estimate."""
