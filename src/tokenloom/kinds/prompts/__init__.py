"""kind: prompts. A record gives a prompt for a model to answer, and the columns by which answers are judged."""
