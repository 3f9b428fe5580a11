"""The content-addressed registry of blobs, revisions and lockfiles, as docs/reference/registry-format.md specifies."""
