"""Opens a recipe as a run, whether its sources are files, stores, token files or synthetic."""
