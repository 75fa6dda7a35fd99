//! A live site of release 2 is upgraded and encrypted under traffic.
