"""What is stored on disk: the cache of compiled code, and packages."""
