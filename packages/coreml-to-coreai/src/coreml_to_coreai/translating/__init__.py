"""From MIL ops to Core AI's, and running the result. Only a child process imports this."""
