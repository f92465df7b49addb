"""`python -m kfac_train.cifar`."""

from kfac_train.recipes.cifar import RECIPE

if __name__ == "__main__":
    RECIPE.main()
