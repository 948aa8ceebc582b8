"""kind: pairs. A record is a prompt with a chosen and a rejected answer."""
