"""`python -m kfac_train.imagenet`."""

from kfac_train.recipes.imagenet import RECIPE

if __name__ == "__main__":
    RECIPE.main()
