//! What reading a file's own layout needs, whose rows start at any byte.
