"""The logic behind the Snakefile: the config, what is out of date, and what a run reports."""
