"""`tokenloom show --template`: the chat template of each source, ready to be saved and edited."""

import sys
from typing import TYPE_CHECKING

from tokenloom.cli.output import one_line, say_json
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.recipe import Recipe


def show_templates(recipe: "Recipe", as_json: bool) -> None:
    """Reads no record, so that it also works where a template refuses the data. Only templates go to stdout."""
    from tokenloom.kinds.chat.choice import choose
    from tokenloom.sources.stores import SourceStores

    definition = SourceStores(recipe).definition
    choices = {
        name: choose(source.template, definition, recipe._base)
        for name, source in recipe.ordered()
        if definition is not None
        and source.kind in (None, "chat", "pairs")
        and (source.files is not None or source.records is not None)
    }
    if not choices:
        raise TokenloomError("No source reads conversations from files or records, so there is no template to show.")
    if as_json:
        say_json({name: {"name": choice.name, "templates": choice.sources} for name, choice in choices.items()})
        return
    for name, choice in choices.items():
        print(one_line(f"{name}: {choice.name}"), file=sys.stderr)
        for use, text in choice.sources.items():
            if use != "default":
                print(one_line(f"{name}: for records with tools"), file=sys.stderr)
            if sys.stdout.isatty():  # a template is a stranger's text
                text = "\n".join(map(one_line, text.expandtabs(4).splitlines()))
            print(text.removesuffix("\n"), flush=True)  # jinja2 drops one newline at the end
