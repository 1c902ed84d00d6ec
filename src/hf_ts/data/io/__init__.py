"""File formats: readers that produce columns, and writers of result tables."""
