"""`tokenloom show --template`: the chat template of each source, ready to be saved and edited."""

import sys
from typing import TYPE_CHECKING

from tokenloom.cli.output import one_line, say_json
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.recipe import Recipe


def show_templates(recipe: "Recipe", as_json: bool) -> None:
    """Prints the templates to stdout and their titles to stderr.

    It reads no record, so it also works where a template refuses the data.
    """
    from tokenloom.kinds.table import KINDS
    from tokenloom.sources.stores import SourceStores

    definition = SourceStores(recipe).definition
    templates = {}
    for name, source in recipe.ordered():
        if definition is not None and (source.files is not None or source.records is not None):
            kinds = [KINDS[source.kind]] if source.kind else KINDS.values()
            folder = recipe.folder_of("template", name)
            if found := next(filter(None, (kind.templates(source, definition, folder) for kind in kinds)), None):
                templates[name] = found
    if not templates:
        raise TokenloomError("No source reads conversations from files or records, so there is no template to show.")
    if as_json:
        say_json({name: {"name": title, "templates": texts} for name, (title, texts) in templates.items()})
        return
    for name, (title, texts) in templates.items():
        print(one_line(f"{name}: {title}"), file=sys.stderr)
        for use, text in texts.items():
            if use != "default":
                print(one_line(f"{name}: for records with tools"), file=sys.stderr)
            if sys.stdout.isatty():  # a downloaded template may hold terminal control characters
                text = "\n".join(map(one_line, text.expandtabs(4).splitlines()))
            print(text.removesuffix("\n"), flush=True)  # jinja2 drops one newline at the end
