"""A stack's configuration, read alike from the engine, from its files and from the command line."""
