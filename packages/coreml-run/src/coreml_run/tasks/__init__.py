"""What an encoder is used for: answers to texts, and how often they are right."""
