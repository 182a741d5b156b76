//! The containers that have a directory bound.
