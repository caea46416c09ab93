"""Operations over whole texts."""
