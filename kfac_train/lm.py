"""`python -m kfac_train.lm`."""

from kfac_train.recipes.lm import RECIPE

if __name__ == "__main__":
    RECIPE.main()
