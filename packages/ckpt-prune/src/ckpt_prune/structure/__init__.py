"""What a checkpoint's config and tensor names say about its layers."""
