pub use crate::catalog::view::cascade::*;
