"""sweeper's own loop, which trains the built-in language model or a user's `Task`."""
