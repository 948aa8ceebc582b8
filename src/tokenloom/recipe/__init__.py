"""What the user asks for: the keys of a recipe, and how one is read and checked."""

from tokenloom.recipe.keys import Crop, Phase, Recipe, Source
from tokenloom.recipe.load import RecipeLike, load_recipe

__all__ = ["Crop", "Phase", "Recipe", "RecipeLike", "Source", "load_recipe"]
