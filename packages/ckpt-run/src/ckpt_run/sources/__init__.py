"""Files, folders, streams and data sets as rows."""
