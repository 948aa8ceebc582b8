"""Users' own functions and models: what identifies them, and how they are run."""
