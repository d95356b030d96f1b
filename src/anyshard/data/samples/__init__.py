"""From token ids to each objective's samples."""
