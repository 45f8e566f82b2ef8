"""Tables of named columns: from files and data frames to fitted columns and samples."""
