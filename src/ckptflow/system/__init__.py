"""This process and the machine that it runs on: cores, memory, signals and locks."""
