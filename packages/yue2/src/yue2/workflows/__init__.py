"""Operations built on the song engine: job creation, revisions, covers, best-of-N, output directories, batches."""
