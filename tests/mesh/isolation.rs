//! One project cannot reach another, or the host.
