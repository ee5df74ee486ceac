"""What every command line does alike: messages, signals, exit codes and shared flags."""
