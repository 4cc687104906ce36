//! How data moves through a step: iterations, accumulation, replicas, output modes, anchors and the host's buffers.

mod accumulation;
mod anchors;
mod buffers;
mod handover;
mod modes;
mod ranks;
mod replica_groups;
mod scale;
mod weights;
