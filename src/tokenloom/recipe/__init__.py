"""What the user asks for: the keys of a recipe, and how one is read and checked."""

from tokenloom.recipe.keys import Recipe
from tokenloom.recipe.load import RecipeLike, load_recipe
from tokenloom.recipe.phases import Phase
from tokenloom.recipe.row_keys import Crop
from tokenloom.recipe.source import Source

__all__ = ["Crop", "Phase", "Recipe", "RecipeLike", "Source", "load_recipe"]
