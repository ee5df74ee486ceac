"""The saved asset on Apple's runtime, against its source on coreml-run."""
