"""What differs between model families: finding a model's parts, and swapping them on that one instance."""
