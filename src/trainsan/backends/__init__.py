"""The only code that imports a framework: one package for each."""
