//! Sessions on the devices that stand for IPUs.

mod agree;
mod attachment;
mod calibration;
mod lowering;
mod networks;
mod primitives;
mod products;
mod properties;
mod published;
