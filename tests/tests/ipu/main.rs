//! Sessions on the devices that stand for IPUs.

mod agree;
mod attachment;
mod calibration;
mod extremes;
mod indexing;
mod lowering;
mod networks;
mod primitives;
mod products;
mod properties;
mod published;
mod serialisation;
mod spread;
