"""The shapes of annotation files: how they are kept, and how they are drawn as masks."""
