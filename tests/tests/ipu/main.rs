//! Sessions on the devices that stand for IPUs.

mod agree;
mod attachment;
mod networks;
mod primitives;
mod properties;
