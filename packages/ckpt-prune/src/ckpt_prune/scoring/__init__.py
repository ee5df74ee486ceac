"""Everything that runs the model. Only this subpackage imports torch and transformers."""
