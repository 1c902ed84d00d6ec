"""The `hf-ts` command: arguments in, table out."""
