"""`python -m kfac_train.preference`."""

from kfac_train.recipes.preference import RECIPE

if __name__ == "__main__":
    RECIPE.main()
