"""The `genloop` command. main.py parses the arguments, and calls `execute` in the module named after the subcommand."""
