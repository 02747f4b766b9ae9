"""Writes winners as a package that needs no kernelkiln. package.py has the steps, and formats.py the other formats."""
