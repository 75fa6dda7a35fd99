//! Only members reach a port that the file does not publish.
