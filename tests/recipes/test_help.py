import pytest

from manual import ROOT
from processes import start, wait


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.py")), ids=lambda recipe: recipe.name)
@pytest.mark.slow
def test_a_recipe_has_help_and_is_in_the_manual(recipe, tmp_path):
    assert wait(start(recipe, "--help", cwd=tmp_path))[0].startswith(f"usage: {recipe.name}")
    assert f"`{recipe.name}" in (ROOT / "docs/recipes.md").read_text()
