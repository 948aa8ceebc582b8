"""Files on disk and behind URLs: list, read, publish once, retry, download."""
