//! Running a program with no more privilege than another process has.
