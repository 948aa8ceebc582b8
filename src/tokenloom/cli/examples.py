"""The examples that end each command's `--help`."""

EXAMPLES: dict[str, dict[str, str]] = {
    "prepare": {
        "Tokenize a recipe's sources": "recipe.yaml",
        "Write a store that can be copied to another machine": "recipe.yaml --out stores",
        "Tokenize files without a recipe": "web/a.jsonl --tokenizer bytes",
    },
    "plan": {
        "Count the whole run": "recipe.yaml",
        "Count what a checkpoint at step 10 has trained on": "recipe.yaml --until 10",
    },
    "show": {
        "Read the first two rows of step 3": "recipe.yaml --step 3 --rows 0,1",
        "Look at a file before writing a recipe": "chat.jsonl --tokenizer bytes",
    },
    "find": {
        "Find the steps that train line 3 of a file": "recipe.yaml --record web/a.jsonl:3",
        "Find a text": "recipe.yaml --text 'click here'",
    },
    "exposure": {"List the test questions that steps 0 to 9 train on": "recipe.yaml --against test.jsonl --step 10"},
    "report": {"Write the page": "recipe.yaml -o report.html"},
    "verify": {
        "Check a recipe's stores": "recipe.yaml",
        "Build damaged shards again": "recipe.yaml --repair",
    },
    "export": {"Write train.bin and train.idx for Megatron": "recipe.yaml --to megatron -o exported"},
    "cache": {
        "List the stores": "",
        "See what a month without use would remove": "--prune --older-than 30 --dry-run",
    },
    "schema": {"Save it for an editor": "-o recipe.schema.json"},
}
"""For each command: what an example does, and its arguments."""


def epilog(command: str) -> str:
    """The command's examples as help text. A paragraph that starts with \\b is not wrapped."""
    shown = [f"\b\n  # {task}\n  tokenloom {command} {given}".rstrip() for task, given in EXAMPLES[command].items()]
    return "\n\n".join(shown).replace("\b\n", "\b\nExamples:\n", 1)
