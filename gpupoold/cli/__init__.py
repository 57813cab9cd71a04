"""The commands. Each is in the file of its name, and `main` lists them."""
