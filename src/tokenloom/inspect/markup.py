"""Builds HTML and SVG. Every string is escaped unless it is Markup, which only `tag` and `joined` make of others."""

import html
from collections.abc import Iterable

from tokenloom.errors import printable


class Markup(str):
    """Text that is HTML already. Any operation on it gives a plain string, which is escaped again."""


Content = str | Iterable["Content"] | None


def joined(content: Content) -> Markup:
    """Escapes strings and concatenates nested content."""
    if content is None or isinstance(content, Markup):
        return content or Markup()
    if isinstance(content, str):
        return Markup(html.escape(printable(content)))
    return Markup("".join(map(joined, content)))


def tag(name: str, classes: str = "", /, *content: Content, **attributes: str | float) -> Markup:
    """Builds an element. An underscore in an attribute's name becomes a hyphen, as in `text_anchor=`."""
    given = ({"class": classes} if classes else {}) | attributes
    values = {key: f"{value:.2f}" if isinstance(value, float) else str(value) for key, value in given.items()}
    start = name + "".join(f' {key.replace("_", "-")}="{joined(str(value))}"' for key, value in values.items())
    return Markup(f"<{start}>" if name == "meta" else f"<{start}>{joined(content)}</{name}>")
