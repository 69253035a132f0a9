//! Outbound networking that Palisade's programs share.

pub mod backoff;
pub mod connect;
pub mod egress;
pub mod tls;
