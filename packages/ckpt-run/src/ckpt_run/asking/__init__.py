"""What a command can be asked. Each option is declared once, for the shell and for Python."""
