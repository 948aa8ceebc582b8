"""kind: choices. A record is a state, a question, some choices and what is known of the answer."""
