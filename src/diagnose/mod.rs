//! Pure: facts about a file and a caller in, cause and remedy out.
