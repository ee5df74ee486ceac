"""What every command line does alike: messages, signals and exit codes."""
