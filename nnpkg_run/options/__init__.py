"""The options of every command, which come from command-line flags, Python keywords or a settings file."""
