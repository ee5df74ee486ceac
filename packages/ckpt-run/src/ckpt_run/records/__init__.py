"""What a row of a user's file holds: text, a pair, a chat or token ids."""
