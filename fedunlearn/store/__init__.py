"""What a federation and its sites keep on disk. The formats are described in docs/files.md."""
