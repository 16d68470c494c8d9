pub fn register(_suite: &mut crate::Suite) {}
